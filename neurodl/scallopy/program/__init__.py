"""The source text of a context, which grows one fragment at a time."""
