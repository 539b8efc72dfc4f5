"""The state that all stages of an evaluation share: `Execution`, `Database`, options, limits and access policy."""
