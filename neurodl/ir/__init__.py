"""The intermediate representation: typed, desugared rules. The checks produce it and the planner consumes it."""
