"""HTML output: the report, its charts and thumbnails, and notebook tables."""
