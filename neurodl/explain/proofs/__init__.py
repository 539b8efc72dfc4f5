"""Why-provenance: finds the derivations of a fact, and selects its most probable proofs."""
