"""Values of algebraic data types: construction, pattern matching and parsing."""
