"""Inference for local language models. `backend` is the entry point, and imports torch only for a cache miss."""
