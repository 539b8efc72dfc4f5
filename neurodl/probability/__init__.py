"""The registry of provenances by name. A provenance's module is imported only when it is used."""

from importlib import import_module

from neurodl.errors import UsageError
from neurodl.foreign.provenance import Provenance
from neurodl.runtime.execution import Execution

_CLASS_PATHS = {
    "exact": "exact.ExactProvenance",
    "sample": "monte_carlo.MonteCarloProvenance",
    "mpe": "mpe.MpeProvenance",
    "unit": "semirings.UnitProvenance",
    "bool": "semirings.BooleanProvenance",
    "proofs": "proofs.AllProofsProvenance",
    "tropical": "semirings.TropicalProvenance",
    "realtropical": "semirings.RealTropicalProvenance",
    "minmaxprob": "semirings.MinMaxProvenance",
    "addmultprob": "semirings.AddMultProvenance",
    "topkproofs": "proofs.TopKProofsProvenance",
    "topbottomkclauses": "proofs.TopBottomKClausesProvenance",
}

PROVENANCES = tuple(_CLASS_PATHS)

# Outside `neurodl.nn`, a differentiable provenance computes its values without gradients.
_CLASS_PATHS |= {
    "diffmaxmultprob": "semirings.MaxMultProvenance",
    "diffnandmultprob": "semirings.NandMultProvenance",
    "diffnandminprob": "semirings.NandMinProvenance",
    "diffsamplekproofs": "proofs.SampledProofsProvenance",
}
# Maps each accepted name, aliases included, to its key in `_CLASS_PATHS`.
CANONICAL_NAMES = {name: name for name in _CLASS_PATHS} | {
    "diffminmaxprob": "minmaxprob",
    "diffaddmultprob": "addmultprob",
    "diffaddmultprob2": "addmultprob",
    "diffmaxmultprob2": "diffmaxmultprob",
    "diffnandmultprob2": "diffnandmultprob",
    "difftopkproofs": "topkproofs",
    "difftopkproofsdebug": "topkproofs",
    "difftopbottomkclauses": "topbottomkclauses",
}


def get_provenance_class(name: str) -> type[Provenance]:
    """Return the class of the provenance with the canonical `name`."""
    if name not in _CLASS_PATHS:
        raise UsageError(f"unknown provenance {name!r}; the choices are {', '.join(PROVENANCES)}")
    module_name, _, class_name = _CLASS_PATHS[name].partition(".")
    return getattr(import_module(f"{__name__}.provenances.{module_name}"), class_name)


def create_provenance(execution: Execution) -> Provenance:
    return get_provenance_class(execution.options.provenance)(execution)
