"""Backends that run models in this process, with torch and transformers."""
