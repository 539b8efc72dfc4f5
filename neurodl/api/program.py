"""`compile`, `load` and `Program`: the entry points of the Python API."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from neurodl.api.jobs.compilation import CachingCompiler
from neurodl.api.jobs.job import ExecutionFactory, Job
from neurodl.api.jobs.settings import create_settings, parse_keywords
from neurodl.api.result import Result
from neurodl.compiler.checks import read_source
from neurodl.diagnostics.codes import INPUT_DEPENDENT
from neurodl.errors import Source, UsageError
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.reporting.progress import issue_warning


def compile(source: str, *, extensions: Iterable[Any] = (), **options: Any) -> Program:
    """Check the program text `source`. Each command-line option is a keyword, which `Program.run` may override."""
    if not isinstance(source, str):
        raise UsageError(f"`compile` takes a program's text, not {type(source).__name__}; `load` takes a path")
    return Program(Source("<string>", source), extensions, options, warn_at="compile")


def load(path: str | os.PathLike[str], *, extensions: Iterable[Any] = (), **options: Any) -> Program:
    """Like `compile`, but read the program from the file `path`."""
    return Program(read_source(os.fspath(path)), extensions, options, warn_at="compile")


class Program:
    """A checked program with its options. It is immutable, so any number of threads may run it at the same time."""

    def __init__(
        self,
        source: Source,
        extensions: Iterable[Any],
        options: Mapping[str, Any],
        imports: dict[str, str] | None = None,
        warn_at: Literal["compile", "run"] | None = None,
    ) -> None:
        """`imports` maps paths to texts. `warn_at` is when `warnings` are issued; with None, the caller prints them."""
        self._keywords = parse_keywords(options)
        extensions = tuple(extensions) if isinstance(extensions, Iterable) else (extensions,)
        self._compiler = CachingCompiler(source, extensions, imports or {})
        # Copies, because the caller may mutate its lists and dicts later.
        self._options = {
            name: copy.copy(value) if isinstance(value, list | dict | set) else value for name, value in options.items()
        }
        settings = create_settings(self._keywords)
        checked = self._compiler.check_program(settings, tuple((name, None) for name in sorted(settings.input)))
        self.source, self.warnings = source, checked.warnings
        # The errors that a run raises unless it supplies further facts.
        self.input_errors = checked.input_errors
        self._copies_warn_at: Literal["run"] | None = "run" if warn_at else None
        if warn_at is None:
            self._compiler.reported_warnings = frozenset(map(str, self.warnings))
        elif warn_at == "compile" and not settings.options.quiet:
            texts = [str(warning) for warning in self.warnings if warning.code not in INPUT_DEPENDENT]
            self._compiler.reported_warnings = frozenset(texts)
            for text in texts:
                issue_warning(text)

    def with_text(self, text: str) -> Program:
        """Return a program with the source `text`, and the name, extensions, options and imports of this one."""
        compiler, source = self._compiler, Source(self.source.name, text)
        return Program(source, compiler.extensions, self._options, dict(compiler.imports), self._copies_warn_at)

    def run(self, facts: Mapping[str, Any] | None = None, **options: Any) -> Result:
        """Evaluate the queries. `facts` maps relation names to rows, which are added to the program's own facts."""
        return Result.from_job(self.create_job(facts, **options))

    async def arun(self, facts: Mapping[str, Any] | None = None, **options: Any) -> Result:
        """Like `run`, on another thread. Cancellation stops the run, which caches its answers and writes no file."""
        import asyncio

        executions: list[Execution] = []
        is_cancelled = False

        def create_execution(options: Options) -> Execution:
            executions.append(execution := Execution(options))
            if is_cancelled:
                execution.is_cancelled = True
            return execution

        def evaluate() -> Result:
            job = self.create_job(facts, create_execution, **options)
            return Result.from_job(job, create_execution(job.options))

        try:
            return await asyncio.to_thread(evaluate)
        except asyncio.CancelledError:
            is_cancelled = True
            for execution in executions:
                execution.is_cancelled = True
            raise

    def plan(self, facts: Mapping[str, Any] | None = None, **options: Any) -> str:
        """Return the plan by which `run` would evaluate the queries, as text."""
        from neurodl.plan import format_plan

        return format_plan(self.create_job(facts, **options).plan)

    def create_job(
        self, facts: Mapping[str, Any] | None = None, create_execution: ExecutionFactory = Execution, /, **options: Any
    ) -> Job:
        """Validate the arguments of `run` and return them as a job, without evaluating any rule or model."""
        keywords = parse_keywords(options, self._keywords)
        return Job(self._compiler, keywords, {} if facts is None else facts, create_execution)

    def __reduce__(self) -> tuple[Any, ...]:
        compiler = self._compiler
        return Program, (compiler.source, compiler.extensions, self._options, compiler.imports, self._copies_warn_at)

    def __repr__(self) -> str:
        return f"<neurodl.Program {self.source.name}>"
