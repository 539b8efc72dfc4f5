"""Approximate analyses of a derivation graph: its sensitivity to each event, and its posterior under miscalibration."""
