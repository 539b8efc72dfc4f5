"""Reading relations from tables and documents. `source.FileSource` is the entry point."""
