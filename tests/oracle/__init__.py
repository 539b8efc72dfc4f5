"""A test oracle: a generator of random programs and a naive interpreter. Nothing here imports neurodl."""
