"""The flags of the subcommands that evaluate a program. Their values are parsed later, as the API's keywords are."""

import gc
import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from neurodl.api.jobs.settings import KEYWORDS
from neurodl.api.program import Program
from neurodl.compiler.checks import read_source
from neurodl.diagnostics import Diagnostic, limits
from neurodl.errors import DataError, Source, UsageError
from neurodl.probability import PROVENANCES
from neurodl.runtime.options import SCHEDULERS
from neurodl.runtime.reporting.progress import print_stderr

_FLAG_GROUPS = {
    "queries and inputs": {
        "--query Q ...": "a relation, or an atom such as 'route(7, _)', in place of the file's queries",
        "--output-all": "output every relation, regardless of the file's queries",
        "--evidence FACT ...": "condition every result on FACT, which may start with 'not'",
        "--input REL=PATH ...": "read REL from a file, directory, glob or - in place of its @file",
        "--sample REL=N ...": "use a random sample of N rows of REL; a larger sample includes a smaller one",
        "--raw-csv": "neither add nor remove the ' that marks a formula in CSV as text",
    },
    "evaluation": {
        "--provenance NAME": f"one of {', '.join(PROVENANCES)} (default: exact)",
        "-k N": "the number of proofs that the top-k provenances keep (default: 3)",
        "--seed N": "the seed of every random choice (default: 1234)",
        "--iter-limit N": "stop each recursion after N rounds",
        "--stop-at-goal": "stop a recursion once the @goal relation holds",
        "--scheduler NAME": f"for relations with no @scheduler: {', '.join(SCHEDULERS)} (default: lfp)",
    },
    "models": {
        "--model [PRED=]NAME ...": "the model of PRED, or of each @gpt that names none (default: $NEURODL_MODEL)",
        "--allow WHAT ...": "let the program name a remote model, fetch URLs or write outside the working directory: "
        "any of remote,network,write",
        "--no-files": "forbid the program to read or write files; --input and --output still work",
        "--max-calls N": "stop before model call N + 1 (default: 10,000 remote calls)",
        "--max-cost DOLLARS": "stop before the model call that could bring the cost above DOLLARS",
        "--no-early-stopping": "make each step's model calls at once, even if fewer would determine the result",
        "--config FILE": "the file that names endpoints (default: $NEURODL_CONFIG, else config.toml in the user's "
        "configuration directory)",
        "--cached-only": "stop at the first model request that is not in the cache",
        "--cache DIR": "the directory of the answer cache (default: $NEURODL_CACHE, else the user's cache directory)",
        "--no-cache": "neither read nor write the answer cache",
        "--allow-mixed-models": "continue when a server reports different models under one model name",
    },
    "limits and messages": {
        "--threads N": "the maximum number of threads (default: one per core, and at most 8 for rules)",
        "--device NAME": "run local models on cpu, cuda, cuda:N, mps or xpu (default: a GPU if there is one)",
        "--precision NAME": "run local models in int8, bfloat16, float16 or float32 (default: auto, by the hardware)",
        "--cluster ADDRESS": "run model batches and recursions on this Ray cluster; local starts a private one",
        "--timeout S": "stop after S seconds",
        "--max-memory SIZE": "stop when the memory in use exceeds SIZE, such as 4G",
        "--quiet": "show no progress, notes or warnings",
    },
}


def add_flag_group(parser: ArgumentParser, title: str, help_by_syntax: Mapping[str, str]) -> None:
    """Add flags by their syntax: `--name` is a switch, `--name VALUE` takes a value, and `...` makes it repeatable."""
    group = parser.add_argument_group(title)
    for syntax, help_text in help_by_syntax.items():
        match syntax.split():
            case [flag]:
                group.add_argument(flag, action="store_true", default=None, help=help_text)
            case [flag, metavar]:
                group.add_argument(flag, metavar=metavar, help=help_text)
            case [flag, metavar, "..."]:
                group.add_argument(flag, metavar=metavar, action="append", help=f"{help_text}; repeatable")


def add_program_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the program, or - for standard input")
    add_evaluation_flags(parser)


def add_evaluation_flags(parser: ArgumentParser) -> None:
    for title, flags in _FLAG_GROUPS.items():
        add_flag_group(parser, title, flags)


def get_cli_options(arguments: Namespace) -> dict[str, Any]:
    """Return the flags that the user passed, as keywords for `Program`."""
    return {name: value for name in KEYWORDS if (value := getattr(arguments, name, None)) is not None}


def has_stdin_input(arguments: Namespace) -> bool:
    return any(text.endswith("=-") for text in arguments.input or ())


def load_program(arguments: Namespace) -> Program:
    """Compile the program `arguments.file` with the user's flags, and print its warnings."""
    if arguments.file == "-" and has_stdin_input(arguments):
        raise UsageError("standard input cannot hold both the program and an input")
    program = Program(read_program(arguments.file), (), get_cli_options(arguments))
    if not arguments.quiet:
        print_diagnostics(program.warnings)
    # `main` disables garbage collection during start-up, whose objects never need to be scanned.
    gc.freeze()
    gc.enable()
    return program


def read_program(name: str) -> Source:
    """Read the file `name`, or standard input for `-`."""
    if name != "-":
        return read_source(name)
    stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
    try:
        # A pipe may be unbounded, so read only enough to detect that the program is too long.
        return Source("<stdin>", stream.read(limits.MAX_CHARACTERS + 1))
    except UnicodeError:
        raise DataError("the program on standard input is not UTF-8 text") from None
    finally:
        stream.detach()


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        print_stderr(str(diagnostic))
