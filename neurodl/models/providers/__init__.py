"""Backends for models on servers that implement the OpenAI protocol."""
