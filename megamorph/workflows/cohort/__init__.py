"""The selection of rows, covariates and participants that every model and analysis starts from."""
