"""Scallop's decorators for foreign functions, predicates and attributes."""
