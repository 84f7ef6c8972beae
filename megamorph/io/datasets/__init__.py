"""Discovery of scans in a dataset, with one module for each directory layout."""
