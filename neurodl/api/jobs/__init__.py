"""A job: a checked program with its options, inputs and output files, ready to be evaluated."""
