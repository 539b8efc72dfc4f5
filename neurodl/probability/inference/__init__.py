"""Exact and bounded probabilistic inference on the derivation graph."""
