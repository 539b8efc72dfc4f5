"""Selects the number format of a local model for the hardware, and converts the model's weights to it."""
