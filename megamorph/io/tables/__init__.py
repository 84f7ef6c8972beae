"""Reading, querying, joining and writing of tables."""
