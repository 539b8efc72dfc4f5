"""One reader for each table format. Each returns a `CellGrid`."""
