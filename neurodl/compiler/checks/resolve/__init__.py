"""Name resolution: turns the syntax tree into the HIR, and records type constraints on the way."""
