"""The registry of differentiable provenances by name."""

from neurodl.nn.circuit.layered_circuit import ArithmeticCircuit
from neurodl.nn.lru_cache import LruCache
from neurodl.nn.provenances.exact import DifferentiableExact, DifferentiableProvenance
from neurodl.nn.provenances.proofs import DifferentiableKClauses, DifferentiableSampleK, DifferentiableTopK
from neurodl.nn.provenances.semirings import SEMIRINGS, DifferentiableSemiring
from neurodl.runtime.execution import Execution

DEBUG_PROVENANCE = "difftopkproofsdebug"
PROOF_PROVENANCES = {
    "difftopkproofs": DifferentiableTopK,
    "difftopbottomkclauses": DifferentiableKClauses,
    "diffsamplekproofs": DifferentiableSampleK,
    DEBUG_PROVENANCE: DifferentiableTopK,
}

PROVENANCES = ("exact", *PROOF_PROVENANCES, *SEMIRINGS)


def create_differentiable_provenance(
    name: str, execution: Execution, circuits: LruCache[ArithmeticCircuit]
) -> DifferentiableProvenance:
    provenance = (
        DifferentiableSemiring(execution, *SEMIRINGS[name])
        if name in SEMIRINGS
        else PROOF_PROVENANCES.get(name, DifferentiableExact)(execution, circuits)
    )
    provenance.name = name
    return provenance
