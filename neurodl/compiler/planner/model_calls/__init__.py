"""Passes that reduce or count the calls to models."""
