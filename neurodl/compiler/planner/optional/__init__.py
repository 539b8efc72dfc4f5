"""Optimisations: each only reduces the work that a program takes, and tests disable them one at a time."""
