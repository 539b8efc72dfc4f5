"""Trainable parameters for the models behind predicates."""
