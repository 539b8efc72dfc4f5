"""Frames of variable bindings, and the vectorised evaluation of expressions over them."""
