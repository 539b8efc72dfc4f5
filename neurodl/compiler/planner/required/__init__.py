"""Passes that define the language: without one, a program's rows, errors or termination change."""
