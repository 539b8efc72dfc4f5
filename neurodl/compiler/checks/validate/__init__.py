"""Whole-program checks on the IR: stratification and lints."""
