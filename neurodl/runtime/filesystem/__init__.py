"""File-system helpers: change detection, temporary files and SQLite connections."""
