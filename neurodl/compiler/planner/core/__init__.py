"""The mutable plan that the passes rewrite, and the analyses that several passes share."""
