"""Why-not provenance: finds the literal at which each rule fails, and the inputs that cause it."""
