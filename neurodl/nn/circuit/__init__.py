"""Arithmetic circuits: their construction from BDDs or proofs, and their evaluation on tensors."""
