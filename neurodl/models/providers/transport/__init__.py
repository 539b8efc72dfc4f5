"""How requests reach a server: its address and key, HTTP, the Batch API, and the classification of errors."""
