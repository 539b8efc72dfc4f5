"""Demand-driven evaluation: magic sets, sideways information passing and factoring."""
