"""The compiler: parses source text, checks it, and plans its evaluation."""
