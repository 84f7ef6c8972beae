"""Reading and writing of user files: images, tables and datasets, on disk or in an object store."""
