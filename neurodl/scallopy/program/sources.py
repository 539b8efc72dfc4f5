"""`ContextSources`: an immutable list of source fragments and extensions, checked each time a fragment is added."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from neurodl.api.program import Program
from neurodl.compiler.checks.loader import load_program, read_source, read_text
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import Source
from neurodl.ir.program import TypedRelation
from neurodl.library.extensions import Extension
from neurodl.scallopy.extensions.attributes import ForeignAttribute, expand_attributes
from neurodl.scallopy.program.codegen import format_literal
from neurodl.scallopy.program.incremental_check import ProgramSummary

# Beyond this number of fragments, an addition is checked incrementally if possible.
_MAX_FULL_CHECK_FRAGMENTS = 16


class ContextSources(Struct, frozen=True, eq=False, dict=True):
    """The program is a root source that imports each fragment, so a diagnostic counts lines within its fragment."""

    fragments: tuple[str, ...] = ()
    # By name: the original text of each fragment, and of each file that a fragment imports.
    texts: dict[str, str] = {}
    extensions: dict[str, Extension] = {}
    attributes: dict[str, ForeignAttribute] = {}

    def with_text(self, text: str, label: str) -> ContextSources:
        return self._with_fragment(Source(f"<{label} {len(self.fragments) + 1}>", text))

    def with_file(self, path: str | os.PathLike[str]) -> ContextSources:
        return self._with_fragment(read_source(os.path.abspath(path)))

    def with_extension(self, extension: Extension) -> ContextSources:
        return self._replace_fields(extensions=self.extensions | {extension.definition.name: extension})

    def with_attribute(self, attribute: ForeignAttribute) -> ContextSources:
        return self._replace_fields(attributes=self.attributes | {attribute.name: attribute})

    def _with_fragment(self, fragment: Source) -> ContextSources:
        """Raise `CompileError` if the program is invalid with `fragment`."""
        texts = {fragment.name: fragment.text} | self.texts
        updated = self._replace_fields(fragments=(*self.fragments, fragment.name), texts=texts)
        is_long = len(self.fragments) >= _MAX_FULL_CHECK_FRAGMENTS
        if is_long and (summary := self._summary.try_add_fragment(fragment, self._all_extensions)):
            updated.__dict__["_summary"] = summary
        else:
            _ = updated.program
        return updated

    def _replace_fields(self, **fields: Any) -> ContextSources:
        updated = replace(self, **fields)
        # Carry the expansions over, so that each foreign attribute is called only once for an item.
        texts, generated = self._expanded
        updated.__dict__["_expanded"] = dict(texts), dict(generated)
        return updated

    @cached_property
    def _expanded(self) -> tuple[dict[str, str], dict[str, Extension]]:
        """The texts with foreign attributes erased, and the extensions that those generated. They are not pickled."""
        return {}, {}

    @property
    def _all_extensions(self) -> Iterable[Extension]:
        return (self.extensions | self._expanded[1]).values()

    @property
    def _root_source(self) -> Source:
        return Source("<context>", "\n".join(f"import {format_literal(fragment)}" for fragment in self.fragments))

    def _load_items(self) -> list[tree.ItemNode]:
        def read_import(path: Path) -> str:
            if str(path) not in self.texts:
                self.texts[str(path)] = read_text(path)
            return self._expanded[0].setdefault(str(path), self.texts[str(path)])

        return load_program(self._root_source, (), (), read_import, DiagnosticReport()).items

    @cached_property
    def program(self) -> Program:
        texts, generated = self._expanded
        if self.attributes:
            extensions = expand_attributes(self._load_items(), self.attributes, texts)
            generated |= {extension.definition.name: extension for extension in extensions}
        imports = self.texts | texts
        program = Program(self._root_source, self._all_extensions, {}, imports, "run")
        self.texts.update(imports | self.texts)
        return program

    @cached_property
    def _summary(self) -> ProgramSummary:
        return ProgramSummary.from_program(self.program.create_job().program, self._load_items())

    @cached_property
    def relations(self) -> Mapping[str, TypedRelation]:
        return self.program.create_job().program.relations

    def find_relation(self, name: str) -> TypedRelation | None:
        """Look up `name`, in the summary if possible. The types of an undeclared relation need the whole program."""
        relation = self._summary.relations.get(name) if "_summary" in self.__dict__ else None
        return relation if relation and relation.is_declared else self.relations.get(name)

    @cached_property
    def visible_names(self) -> frozenset[str]:
        """The relations that are not `@hidden`, or are queried."""
        return frozenset(query.name for query in self.program.create_job(output_all=True).program.queries)
