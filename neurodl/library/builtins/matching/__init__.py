"""Functions that match a string against a regular expression, or measure its distance from another string."""
