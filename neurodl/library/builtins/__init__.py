"""The registries of built-in operators, functions and predicates, for the checks, the evaluator and the docs."""

from neurodl.images import functions as images
from neurodl.library.builtins import dates, numeric, siphash, soft_predicates, strings, tensors
from neurodl.library.builtins.casts import CAST, can_cast
from neurodl.library.builtins.entities.variants import create_entity_parser
from neurodl.library.builtins.failures import TRY
from neurodl.library.builtins.matching import distances, regexes
from neurodl.library.builtins.nulls import COALESCE
from neurodl.library.builtins.operators import BINARY, UNARY

__all__ = ["BINARY", "CAST", "FUNCTIONS", "PREDICATES", "TRY", "UNARY", "can_cast"]

FUNCTIONS = {
    function.name: function
    for function in (
        *numeric.FUNCTIONS,
        *strings.FUNCTIONS,
        *regexes.FUNCTIONS,
        *distances.FUNCTIONS,
        *dates.FUNCTIONS,
        siphash.HASH,
        TRY,
        COALESCE,
        # A program that declares variants replaces this with a parser for them.
        create_entity_parser(()),
        *tensors.FUNCTIONS,
        *images.FUNCTIONS.values(),
    )
}

_PREDICATE_MODULES = numeric, strings, dates, tensors, soft_predicates
PREDICATES = {predicate.name: predicate for module in _PREDICATE_MODULES for predicate in module.PREDICATES}
