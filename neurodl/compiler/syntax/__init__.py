"""Parsing with Lark: `parser.parse_source` turns one source text into syntax trees, with a span on every node."""
