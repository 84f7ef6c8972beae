"""Reading, validation and writing of images."""
