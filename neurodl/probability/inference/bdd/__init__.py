"""Inference by knowledge compilation to binary decision diagrams (BDDs)."""
