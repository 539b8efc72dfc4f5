"""`BaseContext`: the methods of Scallop's context that build a program, add facts, run it and read its relations."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from numbers import Real
from typing import Any, Self

from msgspec.structs import replace

from neurodl.api.data.batches import get_batch_size
from neurodl.api.data.facts import FactSource
from neurodl.api.data.legacy_pickles import rename_keys
from neurodl.api.jobs.settings import parse_keywords
from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.printing import format_node
from neurodl.errors import UsageError
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.library.extensions import Extension
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.suggestions import suggest_name
from neurodl.scallopy.evaluation import ContextSettings, ContextSnapshot, to_scallop_rows
from neurodl.scallopy.extensions.attributes import ForeignAttribute
from neurodl.scallopy.facts import Disjunctions, TaggedRows, find_entity_text_columns
from neurodl.scallopy.input_mapping import InputMapping, check_positive_count
from neurodl.scallopy.program import codegen
from neurodl.scallopy.program.sources import ContextSources


class BaseContext:
    """A call that raises leaves the context unchanged. `wmc_with_disjunctions` is ignored: exclusion always applies."""

    def __init__(
        self,
        provenance: str = "unit",
        k: int = 3,
        wmc_with_disjunctions: bool = False,
        train_k: int | None = None,
        test_k: int | None = None,
        custom_provenance: Any = None,
    ) -> None:
        for option, count in (("k", k), ("train_k", train_k), ("test_k", test_k)):
            check_positive_count(option, count)
        name = provenance if custom_provenance is None else "custom"
        self.settings = ContextSettings(name, custom_provenance, k, train_k, test_k).check_provenance()
        self.sources = ContextSources()
        # These attributes are replaced, never mutated, so clones can share them and a module can detect a change.
        self.facts: Mapping[str, tuple[TaggedRows, ...]] = {}
        self.mappings: Mapping[str, InputMapping] = {}
        self._non_probabilistic: frozenset[str] = frozenset()
        self.retain_counts: Mapping[str, int | None] = {}
        # The inputs and the results of the latest `run`.
        self._last_snapshot: ContextSnapshot | None = None
        self._results: Mapping[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last_snapshot": None, "_results": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = rename_keys(state, _certain="_non_probabilistic", retained="retain_counts", _ran="_last_snapshot")
        self.__dict__.update(state)

    @property
    def provenance(self) -> str:
        return self.settings.provenance

    def clone(self, provenance: str | None = None, k: int | None = None) -> Self:
        context = copy.copy(self)
        changes = {"provenance": provenance or self.provenance, "k": check_positive_count("k", k) or self.settings.k}
        context.settings = replace(self.settings, **changes).check_provenance()
        if provenance is None and k is None:
            context._last_snapshot, context._results = self._last_snapshot, self._results
        return context

    # Source

    def add_program(self, program: str) -> None:
        self.sources = self.sources.with_text(_require_text(program), "program")

    def import_file(self, filename: str | os.PathLike[str]) -> None:
        self.sources = self.sources.with_file(filename)

    def add_item(self, item: str) -> list[str]:
        """Add the source text `item`, and return the names of its queries."""
        self.sources = self.sources.with_text(_require_text(item), "item")
        subjects = (node.subject for node in codegen.parse_statements(item) if isinstance(node, tree.QueryStatement))
        return [node.text if isinstance(node, tree.Name) else format_node(node) for node in subjects]

    def add_rule(self, rule: str, tag: Any = None, demand: str | None = None) -> None:
        """Add `rule`, written without `rel`. A tensor or custom `tag` becomes one fact that all bindings share."""
        is_shared = tag is not None and (not isinstance(tag, Real) or self.provenance == "custom")
        text = codegen.format_rule(_require_text(rule), None if is_shared else tag, demand)
        helper_name = f"{codegen.HELPER_PREFIX}tag{len(self.sources.fragments)}"
        self.sources = self.sources.with_text(codegen.add_guard_atom(text, helper_name) if is_shared else text, "rule")
        if is_shared:
            self.facts = {**self.facts, helper_name: (TaggedRows([()], [tag]),)}

    def add_relation(
        self,
        relation_name: str,
        relation_types: Any,
        input_mapping: Any = None,
        retain_topk: int | None = None,
        non_probabilistic: bool = False,
        load_csv: codegen.CSVFileOptions | str | os.PathLike[str] | None = None,
    ) -> None:
        text, updated = codegen.format_declaration(relation_name, relation_types, load_csv), copy.copy(self)
        updated.sources = self.sources.with_text(text, "relation")
        if input_mapping is not None:
            updated.set_input_mapping(relation_name, input_mapping)
        updated.set_sample_topk_facts(relation_name, retain_topk)
        updated.set_non_probabilistic(relation_name, non_probabilistic)
        self.__dict__.update(updated.__dict__, _last_snapshot=self._last_snapshot, _results=self._results)

    def register_foreign_function(self, foreign: Extension) -> None:
        if not isinstance(foreign, Extension):
            raise UsageError(f"decorate {foreign!r} with `@foreign_function` or `@foreign_predicate` first")
        self.sources = self.sources.with_extension(foreign)

    register_foreign_predicate = register_foreign_function

    def register_foreign_attribute(self, attribute: ForeignAttribute) -> None:
        if not isinstance(attribute, ForeignAttribute):
            raise UsageError(f"decorate {attribute!r} with `@foreign_attribute` first")
        self.sources = self.sources.with_attribute(attribute)

    # Facts

    def add_facts(self, relation: str, elems: Iterable[Any], disjunctions: Disjunctions | None = None) -> None:
        updated = copy.copy(self)
        relation, [rows] = updated.parse_batch(relation, [elems], [disjunctions])
        _validate_rows(rows.rows, updated.sources.find_relation(relation))
        self.sources = updated.sources
        self.facts = {**self.facts, relation: (*self.facts.get(relation, ()), rows)}

    def parse_batch(
        self, relation: str, batch: Iterable[Any], disjunctions: Iterable[Disjunctions | None] | None = None
    ) -> tuple[str, list[TaggedRows]]:
        """Parse each sample of `batch`. Return the name of the relation that receives the rows, and the samples."""
        declaration, retain_count = self.get_declaration(relation), self.retain_counts.get(relation)
        is_tagged = self.settings.takes_tags and relation not in self._non_probabilistic
        samples = [
            TaggedRows.parse_rows(declaration, sample, is_tagged, groups).select_top_k(retain_count)
            for sample, groups in zip(batch, disjunctions or repeat(None), strict=False)
        ]
        first_row = next((sample.rows[0] for sample in samples if sample.rows), ())
        return self.get_input_relation(declaration, find_entity_text_columns(first_row, declaration)), samples

    def get_input_relation(self, relation: TypedRelation, entity_columns: Sequence[int] = ()) -> str:
        """Return the name under which facts for `relation` are passed to a run.

        That is a helper relation if entities must be parsed from text, or if the facts would replace a `@file`.
        """
        if not entity_columns and not relation.file:
            return relation.name
        helper_name = "_".join([f"{codegen.HELPER_PREFIX}into", *map(str, entity_columns), relation.name])
        if not self.sources.find_relation(helper_name):
            text = codegen.format_input_rule(helper_name, relation.name, relation.columns, entity_columns)
            self.sources = self.sources.with_text(text, "relation")
        return helper_name

    # Settings

    def set_iter_limit(self, iter_limit: int | None) -> None:
        self.settings = replace(self.settings, iter_limit=parse_keywords({"iter_limit": iter_limit}).get("iter_limit"))

    def remove_iter_limit(self) -> None:
        self.set_iter_limit(None)

    def set_early_discard(self, early_discard: bool = True) -> None:
        self.settings = replace(self.settings, early_discard=early_discard)

    def set_non_probabilistic(self, relation: str | Iterable[str], non_probabilistic: bool = True) -> None:
        """Declare whether the rows of `relation`, one name or several, are passed without tags."""
        names = {self.get_declaration(name).name for name in ([relation] if isinstance(relation, str) else relation)}
        others = self._non_probabilistic - names
        self._non_probabilistic = others | names if non_probabilistic else others

    def set_sample_topk_facts(self, relation: str, amount: int | None) -> None:
        """Keep only the `amount` most probable rows of each list or tensor of facts for `relation`."""
        name = self.get_declaration(relation).name
        self.retain_counts = {**self.retain_counts, name: check_positive_count("retain_topk", amount)}

    def set_input_mapping(self, relation: str, input_mapping: Any, *options: Any, **keywords: Any) -> None:
        """`input_mapping` is an `InputMapping`, or else the first argument of one, followed by its other arguments."""
        declaration, mapping = self.get_declaration(relation), input_mapping
        if not isinstance(mapping, InputMapping):
            mapping = InputMapping(mapping, *options, **keywords)
        elif options or keywords:
            raise UsageError("options cannot be combined with an `InputMapping`: pass them to its constructor")
        _validate_rows(mapping.rows, declaration)
        self.mappings = {**self.mappings, relation: mapping}

    # Running

    def create_snapshot(self, extra_facts: Mapping[str, TaggedRows] | None = None) -> ContextSnapshot:
        chunks_by_name = {name: (*self.facts.get(name, ()), rows) for name, rows in (extra_facts or {}).items()}
        facts = {name: TaggedRows.concatenate_all(chunks) for name, chunks in {**self.facts, **chunks_by_name}.items()}
        return ContextSnapshot(self.sources.program, facts, self.settings)

    def run(self) -> None:
        snapshot = self.create_snapshot()
        self._last_snapshot, self._results = snapshot, snapshot.evaluate()

    def relation(self, relation: str) -> list[Any]:
        """Return the rows of `relation` in the latest run, evaluating it now if the program does not output it."""
        if relation in self._results:
            return to_scallop_rows(self._results[relation])
        if "(" not in relation:
            self.get_declaration(relation)
        if self._last_snapshot is None:
            raise UsageError(f"`{relation}` is not computed yet; call `run()` first")
        return to_scallop_rows(*self._last_snapshot.evaluate([relation]).values())

    def run_batch(self, inputs: Mapping[str, Sequence[Any]], output_relation: str) -> list[list[Any]]:
        """Run once per sample of `inputs`, which has a list of samples for each relation. The context is unchanged."""
        size, batches = get_batch_size(inputs), dict(map(self.parse_batch, inputs, inputs.values()))
        samples = ({name: batch[sample] for name, batch in batches.items()} for sample in range(size))
        return [to_scallop_rows(*self.create_snapshot(facts).evaluate([output_relation]).values()) for facts in samples]

    # Inspection

    def get_declaration(self, relation: str) -> TypedRelation:
        if not (self.has_relation(relation) and (declaration := self.sources.find_relation(relation))):
            raise UsageError(f"unknown relation `{relation}`; {suggest_name(str(relation), self.relations(True))}")
        return declaration

    def has_relation(self, relation: str) -> bool:
        is_known = self.sources.find_relation(relation) is not None
        return is_known and not (is_generated(relation) or relation.startswith(codegen.HELPER_PREFIX))

    def relations(self, include_hidden: bool = False) -> list[str]:
        names = sorted(filter(self.has_relation, self.sources.relations))
        return [name for name in names if include_hidden or name in self.sources.visible_names]

    def num_relations(self, include_hidden: bool = False) -> int:
        return len(self.relations(include_hidden))

    def relation_is_computed(self, relation: str) -> bool:
        return relation in self._results

    def relation_field_names(self, relation: str) -> list[str | None]:
        return [column.name for column in self.get_declaration(relation).columns]


def _validate_rows(rows: list[Any], relation: TypedRelation | None) -> None:
    assert relation
    source = FactSource(rows, relation)
    # The values of untyped columns cannot be checked until all rows have been added and the types are inferred.
    if not relation.untyped_columns:
        source.read_rows(relation, Execution(Options()))


def _require_text(source: Any) -> str:
    if not isinstance(source, str):
        raise UsageError(f"expected source text, not {type(source).__name__}")
    return source
