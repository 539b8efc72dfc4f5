"""The format-independent steps of reading a table: header detection, column selection and cell conversion."""
