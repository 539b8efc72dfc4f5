"""The derivation graph, and the operations that traverse, simplify and evaluate it."""
