"""The file formats of studies and models. docs/formats.md describes them."""
