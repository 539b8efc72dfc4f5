"""Evaluates a context's snapshot with `neurodl.Program` or `neurodl.nn`, and converts results to Scallop's format."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.api.data.facts import Facts
from neurodl.api.data.relation import Relation
from neurodl.api.program import Program
from neurodl.api.result import Result
from neurodl.errors import UsageError
from neurodl.probability import CANONICAL_NAMES, create_provenance
from neurodl.probability.provenances.semirings import SemiringProvenance
from neurodl.runtime.execution import Execution
from neurodl.runtime.suggestions import suggest_name
from neurodl.scallopy.facts import TaggedRows, unwrap_scalar
from neurodl.scallopy.provenance import REQUIRED_METHODS, CustomProvenance, create_custom_facts
from neurodl.values.tensor import Tensor


class ContextSettings(Struct, frozen=True):
    provenance: str
    # The user's provenance object if `provenance` is "custom", and otherwise None.
    custom: Any
    k: int
    train_k: int | None
    test_k: int | None
    iter_limit: int | None = None
    early_discard: bool = True

    @property
    def takes_tags(self) -> bool:
        return self.provenance not in ("unit", "proofs")

    @property
    def has_gradients(self) -> bool:
        return self.provenance.startswith("diff")

    def check_provenance(self) -> ContextSettings:
        if self.provenance == "custom":
            if missing := [name for name in REQUIRED_METHODS if not callable(getattr(self.custom, name, None))]:
                raise UsageError(f"a custom provenance needs the method `{missing[0]}`")
        elif self.provenance not in CANONICAL_NAMES:
            hint = suggest_name(str(self.provenance), CANONICAL_NAMES)
            raise UsageError(f"unknown provenance {self.provenance!r}; {hint}")
        return self


class ContextSnapshot(Struct, frozen=True, eq=False):
    """The immutable state of a context at the time of a run."""

    program: Program
    facts: Mapping[str, TaggedRows]
    settings: ContextSettings

    def evaluate(self, queries: Sequence[str] = ()) -> Mapping[str, Any]:
        """Evaluate `queries`, or else the program's outputs. `to_scallop_rows` converts each relation."""
        settings = self.settings
        options = {"k": settings.k, "iter_limit": settings.iter_limit}
        if settings.has_gradients:
            return self._evaluate_with_gradients(queries, options)
        is_custom = settings.provenance == "custom"
        tag_objects = [settings.custom.zero(), settings.custom.one()] if is_custom else []
        facts = {name: self._convert_facts(rows, tag_objects) for name, rows in self.facts.items()}
        name = None if is_custom else settings.provenance
        job = self.program.create_job(facts, provenance=name, query=list(queries), **options)
        execution = Execution(job.options)
        if is_custom:
            job.custom_provenance_class = CustomProvenance
            custom = CustomProvenance(execution, settings.custom, tag_objects, settings.early_discard)
            return Result.from_job(job, execution, provenance=custom)
        provenance = create_provenance(execution)
        if not settings.early_discard and isinstance(provenance, SemiringProvenance) and provenance.supports_negation:
            provenance.get_viable_mask = lambda tags: np.ones(len(tags), dtype=bool)  # type: ignore[method-assign]
        return Result.from_job(job, execution, provenance=provenance)

    def _convert_facts(self, rows: TaggedRows, tag_objects: list[Any]) -> Facts:
        match self.settings.provenance:
            case "unit":
                return Facts(rows.rows)
            case "proofs":
                return Facts(rows.rows, 1.0, rows.groups)
            case "custom":
                return create_custom_facts(rows, self.settings.custom, tag_objects)
        return TaggedRows(rows.rows, rows.tags and list(map(unwrap_scalar, rows.tags)), rows.groups).to_facts()

    def _evaluate_with_gradients(self, queries: Sequence[str], options: dict[str, Any]) -> Mapping[str, Any]:
        from neurodl import nn

        facts = {name: rows.split_ids()[0].to_facts() for name, rows in self.facts.items()}
        if not (names := queries or [query.name for query in self.program.create_job().program.queries]):
            return {}
        provenance = self.settings.provenance.removesuffix("debug")
        module = nn.Module(self.program, outputs=dict.fromkeys(names), provenance=provenance, **options)
        return module.evaluate({name: [sample] for name, sample in facts.items()})


def convert_tensors(rows: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Convert the `Tensor` values in `rows` to torch tensors, if the script has imported torch."""
    if not (rows and "torch" in sys.modules and any(isinstance(value, Tensor) for value in rows[0])):
        return rows
    to_tensor = sys.modules["torch"].tensor
    return [tuple(to_tensor(value.array) if isinstance(value, Tensor) else value for value in row) for row in rows]


def to_scallop_rows(relation: Any) -> list[Any]:
    """Return the tuples of `relation`, or pairs `(tag, tuple)` under a provenance with tags."""
    if not isinstance(relation, Relation):
        return list(zip(relation.probabilities[0], convert_tensors(relation.tuples), strict=True))
    rows = convert_tensors(list(relation))
    if relation.tag_spec.kind is None:
        return rows
    tags = list(relation.probabilities().values())
    if relation.tag_spec.kind == "proofs":
        tags = [sorted(map(sorted, proofs)) for proofs in tags]
    return list(zip(tags, rows, strict=True))
