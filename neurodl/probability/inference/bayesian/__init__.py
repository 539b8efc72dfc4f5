"""Inference on derivation graphs that have the structure of a Bayesian network."""
