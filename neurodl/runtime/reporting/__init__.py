"""What an execution reports besides its result: progress, warnings and statistics."""
