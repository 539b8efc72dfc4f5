"""Constructors and destructors of entities, which are hash-consed: an id is the hash of a variant and its arguments."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.foreign.function import FailureKind, Function, KernelResult
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.library.builtins.entities.term_parser import TermNode, parse_term
from neurodl.library.builtins.kernels.distinct import apply_batch
from neurodl.runtime.execution import Execution
from neurodl.values.dictionary import ValueDictionary, find_out_of_range
from neurodl.values.hashing import compute_fingerprints, hash_rows
from neurodl.values.types import Type


class Variant(Struct, frozen=True):
    name: str
    types: tuple[Type, ...]


def compute_entity_id(variant: Variant, arguments: Sequence[Any]) -> int:
    """Return the id of the entity of `variant` with the constants `arguments`."""
    dictionary = ValueDictionary()
    columns = list(map(dictionary.encode_constants, ([value] for value in arguments), variant.types, strict=True))
    return hash_rows(dictionary, columns, variant.types, 1, _get_hash_seed(variant.name)).item()


@cache
def _get_hash_seed(name: str) -> int:
    return compute_fingerprints([name]).item()


def _create_entities(execution: Execution, variant: Variant, columns: list[np.ndarray], row_count: int) -> np.ndarray:
    """Add the entities with the encoded arguments `columns` to the entity store, and return their uint64 ids."""
    entities = hash_rows(execution.dictionary, columns, variant.types, row_count, _get_hash_seed(variant.name))
    execution.database.entities.add_entities(variant.name, [entities.view(np.int64), *columns])
    return entities


def create_constructor(variant: Variant) -> Function:
    """Return the function for `new Variant(...)`."""
    return Function(
        f"new {variant.name}",
        (Signature(variant.types, Type.ENTITY),),
        partial(_construct_entities, variant),
        creates=frozenset({variant.name}),
        failure_kind=FailureKind.OVERFLOW,
        never_fails=True,
    )


def _construct_entities(variant: Variant, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    row_count = max(map(len, arguments), default=1)
    columns = [np.broadcast_to(values, row_count) for values in arguments]
    overflow_masks = [mask for mask in map(find_out_of_range, columns, variant.types) if mask is not None]
    if not overflow_masks:
        encoded = list(map(call_site.run.dictionary.encode_values, map(np.ascontiguousarray, columns), variant.types))
        return _create_entities(call_site.run, variant, encoded, row_count), None
    valid_mask, entities = ~np.logical_or.reduce(overflow_masks), np.zeros(row_count, dtype=np.uint64)
    if valid_mask.any():
        entities[valid_mask] = _construct_entities(variant, call_site, *(values[valid_mask] for values in columns))[0]
    return entities, valid_mask


def create_destructor(variant: Variant) -> Predicate:
    """Return a predicate that maps an entity of `variant` to its arguments."""
    bound = (True, *[False] * len(variant.types))
    return Predicate(variant.name, (Type.ENTITY, *variant.types), bound, partial(_match_entities, variant))


def _match_entities(variant: Variant, call_site: CallSite, entities: np.ndarray) -> Answers:
    dictionary = call_site.run.dictionary
    matches = call_site.run.database.entities.find_entities(
        variant.name, dictionary.encode_values(entities, Type.ENTITY)
    )
    rows, columns = matches or (np.empty(0, dtype=np.int64), [np.empty(0, dtype=np.int64)] * len(variant.types))
    return Answers(rows, [dictionary.decode_values(*column) for column in zip(columns, variant.types, strict=True)])


def create_entity_parser(variants: Iterable[Variant], namespace: str = "") -> Function:
    """Return the function `$parse_entity` of the module `namespace`, in a program that declares `variants`."""
    visible = [variant for variant in variants if variant.name.startswith(namespace)]
    types = {variant.name.removeprefix(namespace): variant.types for variant in visible}
    return Function(
        f"${namespace}parse_entity",
        (Signature((Type.STRING,), Type.ENTITY),),
        partial(_parse_entities, namespace, types),
        "Parses the text as an entity. Fails unless the text is a well-typed term of variants and literals",
        creates=frozenset(variant.name for variant in visible),
    )


def _parse_entities(
    namespace: str, types: dict[str, tuple[Type, ...]], call_site: CallSite, texts: np.ndarray
) -> KernelResult:
    return apply_batch(
        (_parse_entities, namespace), partial(_create_terms, call_site.run, namespace, types), call_site, [texts]
    )


def _create_terms(
    execution: Execution, namespace: str, types: dict[str, tuple[Type, ...]], texts: list[str]
) -> list[int | None]:
    terms = [parse_term(text, types) for text in texts]
    # Nodes of equal height and variant are created in one batch, after their subterms.
    layers: dict[tuple[int, str], list[TermNode]] = {}
    for nodes in terms:
        for node in nodes:
            layers.setdefault((node.height, node.variant), []).append(node)
    for (_, name), nodes in sorted(layers.items()):
        execution.check_limits(execution.operation_name)
        columns = []
        for index, type_ in enumerate(types[name]):
            column = [node.arguments[index] for node in nodes]
            values = [child.entity for child in column] if type_ is Type.ENTITY else column
            columns.append(execution.dictionary.encode_constants(values, type_))
        entities = _create_entities(execution, Variant(namespace + name, types[name]), columns, len(nodes))
        for node, entity in zip(nodes, entities.tolist(), strict=True):
            node.entity = entity
    return [nodes[-1].entity if nodes else None for nodes in terms]
