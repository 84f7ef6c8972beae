"""`export`: a study's images, surfaces and tables, for other programs."""
