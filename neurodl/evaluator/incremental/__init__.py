"""Reuse of unchanged strata between executions of an edited program."""
