"""The Datalog workloads: their inputs, their programs, and how each engine runs them."""
