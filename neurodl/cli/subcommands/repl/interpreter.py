"""`ReplInterpreter`: executes REPL entries by editing a list of items and recompiling the program that they form."""

import os
import sys
from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from neurodl.api.program import Program
from neurodl.api.session import Session
from neurodl.cli.dispatch import report_error
from neurodl.cli.flags import print_diagnostics
from neurodl.cli.results import run_job
from neurodl.cli.subcommands.repl.entries import is_command, parse_why_fact, starts_with_item
from neurodl.compiler.checks import read_source
from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import DataError, Error, Source, UsageError
from neurodl.io.write.atomic_files import open_output
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.runtime.reporting.progress import print_stderr
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.escapes import escape_controls
from neurodl.values.text import format_constant
from neurodl.values.types import Type

_SOURCE_NAME = "<repl>"
_CHECK_RELATION = "repl_assertions_hold"
_ENTRY_HELP = {
    "rel ..., type ...": "add an item, as in a file",
    "route, route(7, _)": "run a query; the keyword `query` is optional",
    "assert route(7, 2)": "check the assertion, and add it if it holds",
    "why route(7, 2)": "show the fact's proofs, or where each rule fails",
}
COMMANDS = {
    ":run": "run the queries of the file, or else show every relation",
    ":relations": "list the relations, with their types",
    ":list": "list the items that were added, by number",
    ":drop [N]": "remove item N, or the last one",
    ":reset": "remove all added items",
    ":save PATH": "write the session as a program, to a new file",
    ":help": "show this help",
    ":quit": "end the session, as Ctrl-D does",
}


class ReplInterpreter:
    """The session's program is the entered items plus an import of `file`, which is read again for each entry."""

    def __init__(self, file: str, options: Mapping[str, Any]) -> None:
        self.has_ended = False
        self._file = file
        self._items: list[str] = []
        self._session = Session(options)
        self._shown_warnings: set[tuple[str, str]] = set()
        if file:
            read_source(file)
        self._set_items([])

    def get_source_texts(self) -> list[str]:
        return [*self._items, *self._session.imports.values()]

    def execute_entry(self, entry: str) -> int:
        """Execute `entry` and return an exit status. On an error, print it and leave the items unchanged."""
        items = self._items
        try:
            self._dispatch_entry(entry)
            return 0
        except BaseException as error:
            self._items = items
            if not isinstance(error, Error | MemoryError):
                raise
            return report_error(error)
        finally:
            sys.stdout.flush()

    def execute_batch(self, entries: list[str]) -> int:
        """Execute `entries`: one of any kind, or several `rel` items, checked together and bisected on an error."""
        if len(entries) == 1:
            return self.execute_entry(entries[0])
        try:
            self._add_items("\n".join(entries))
            return 0
        except Error:
            middle = len(entries) // 2
            return max(self.execute_batch(entries[:middle]), self.execute_batch(entries[middle:]))

    def _dispatch_entry(self, entry: str) -> None:
        if is_command(entry):
            name, _, argument = entry.strip().partition(" ")
            self._run_command(name, argument.strip())
        elif (fact := parse_why_fact(entry)) is not None:
            if not fact:
                raise UsageError("`why` takes a fact, as in `why route(7, 2)`")
            from neurodl.api.jobs.explanation import explain_fact

            job = self._compile_items(self._items, query=fact).create_job()
            sys.stdout.write(explain_fact(job, fact, self._session.model_answers).render("text"))
        elif starts_with_item(entry):
            self._add_items(entry)
        elif entry.strip() in ("help", "quit", "exit") and entry.strip() not in self._get_relations():
            self._run_command(f":{entry.strip()}", "")
        else:
            self._run_program(query=entry.strip(), output_all=False)

    def _add_items(self, entry: str) -> None:
        parse_report = DiagnosticReport()
        items = parse_source(Source(_SOURCE_NAME, entry), parse_report).items
        parse_report.raise_if_errors()
        added, queries = [], []
        for item in items:
            if isinstance(item.statement, tree.QueryStatement) and not item.attributes:
                queries.append(entry[item.statement.subject.span.start : item.span.end])
            else:
                added.append(item)
        if added:
            self._set_items([*self._items, *(item.span.text for item in added)])
        if any(isinstance(item.statement, tree.AssertStatement) for item in added):
            # A query of one fact keeps the run from evaluating anything but the assertions.
            program = self._compile_items(
                [*self._items, f"rel {_CHECK_RELATION}()"], query=_CHECK_RELATION, output_all=False
            )
            self._session.run(program.create_job())
        if any(isinstance(item.statement, tree.QueryStatement) for item in added):
            print_stderr("note: a query with an attribute is added to the program; `:run` runs it")
        if queries:
            self._run_program(query=queries, output_all=False)

    def _compile_items(self, items: list[str], **options: Any) -> Program:
        # An import is loaded first wherever it appears. At the end, it does not shift the items' line numbers.
        lines = [*items, _format_import(self._file)] if self._file else items
        return self._session.compile(Source(_SOURCE_NAME, "\n".join(lines)), **options)

    def _set_items(self, items: list[str]) -> None:
        """Check `items`, make them the session's, and print the warnings that are new."""
        warnings = self._compile_items(items).warnings
        keys = [(warning.message, warning.span.text) for warning in warnings]
        if not self._session.options.get("quiet"):
            print_diagnostics(compress(warnings, (key not in self._shown_warnings for key in keys)))
        self._items, self._shown_warnings = items, set(keys)

    def _run_program(self, **options: Any) -> None:
        run_job(self._compile_items(self._items, **options).create_job(), self._session.run)

    def _run_command(self, name: str, argument: str) -> None:
        match name:
            case ":drop":
                self._drop_item(argument)
            case ":save":
                self._save_program(argument)
            case _ if argument and name in (*COMMANDS, ":q", ":exit"):
                raise UsageError(f"`{name}` takes no argument")
            case ":run":
                self._run_program()
            case ":relations":
                self._print_relations()
            case ":list":
                for number, item in enumerate(self._items, 1):
                    print(escape_controls(f"{number:3}  " + item.replace("\n", "\n     "), keep_layout=True))
            case ":reset":
                self._set_items([])
            case ":help":
                print("\n".join(f"{syntax:20}{summary}" for syntax, summary in (_ENTRY_HELP | COMMANDS).items()))
            case ":quit" | ":q" | ":exit":
                self.has_ended = True
            case _:
                hint = suggest_name(name, (syntax.split()[0] for syntax in COMMANDS))
                raise UsageError(f"there is no command `{name}`; {hint}")

    def _get_relations(self) -> Mapping[str, TypedRelation]:
        return self._compile_items(self._items).create_job().program.relations

    def _print_relations(self) -> None:
        for name, relation in sorted(self._get_relations().items()):
            if not is_generated(name):
                columns = (": ".join(filter(None, (column.name, column.type_name))) for column in relation.columns)
                print(f"{name}({', '.join(columns)})")

    def _drop_item(self, argument: str) -> None:
        numbers = [str(number + 1) for number in range(len(self._items))]
        if not numbers:
            raise UsageError("no item has been added")
        if argument and argument not in numbers:
            raise UsageError(f"`:drop` takes a number from 1 to {len(numbers)}, as `:list` shows them")
        dropped_index = int(argument or len(numbers)) - 1
        self._set_items([item for index, item in enumerate(self._items) if index != dropped_index])

    def _save_program(self, name: str) -> None:
        if not name or "\0" in name:
            raise UsageError("`:save` takes a path")
        path = Path(os.path.expanduser(name))
        if os.path.lexists(path):
            raise DataError(f"cannot write {name!r}: it already exists")
        import_lines = [_format_import(os.path.relpath(self._file, path.parent))] if self._file else []
        with open_output(path) as stream:
            stream.write("".join(f"{line}\n" for line in (*import_lines, *self._items)).encode())


def _format_import(path: str) -> str:
    return f"import {format_constant(path, Type.STRING)}"
