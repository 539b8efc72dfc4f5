"""Type inference by unification, type errors, and the conversion of literals to their inferred types."""
