"""Evaluation of one clause as a pipeline of operators, in an adaptive join order."""
