"""The built-in implementations of the `Provenance` interface."""
