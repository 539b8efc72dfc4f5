"""Sending cache misses to a backend: batching, retries, congestion control and the call budget."""
