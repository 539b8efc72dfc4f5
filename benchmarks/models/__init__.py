"""Benchmarks of jobs that call models."""
