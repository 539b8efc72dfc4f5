"""One writer for each output format, except HTML."""
