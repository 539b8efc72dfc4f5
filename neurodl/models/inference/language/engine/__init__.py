"""The inference engine: a scheduler that batches the next-token queries of many rows, and its model runners."""
