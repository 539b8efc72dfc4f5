"""The SQLite answer cache, its export format, and the locks that let processes share it."""
