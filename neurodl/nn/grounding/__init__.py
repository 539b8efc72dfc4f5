"""Evaluates a program for the samples of a batch, and compiles the results to circuits."""
