"""The REPL's line editor, on prompt_toolkit: multi-line entries, history and tab completion."""

import os
import re
from collections.abc import Iterator

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from neurodl.cli.signals import Terminated
from neurodl.cli.subcommands.repl.entries import is_incomplete, split_entries
from neurodl.cli.subcommands.repl.interpreter import COMMANDS, ReplInterpreter
from neurodl.editors.completion import collect_completions
from neurodl.runtime.reporting.progress import print_stderr

_WORD_PATTERN = re.compile(r"(?:^:|[$@])\w*|\w+")


def run_prompt_loop(interpreter: ReplInterpreter) -> None:
    prompt: PromptSession[str] = PromptSession(
        "ndl> ",
        multiline=True,
        prompt_continuation="...  ",
        key_bindings=_create_key_bindings(),
        history=_open_history(),
        completer=_ReplCompleter(interpreter),
        complete_while_typing=False,
        output=create_output(always_prefer_tty=True),
    )
    print_stderr("Enter items and queries. `:help` lists the commands, and Ctrl-D ends the session.")
    while not interpreter.has_ended:
        try:
            text = prompt.prompt()
        except Terminated:
            raise
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        try:
            # Pasted text may contain several entries.
            for entry in split_entries(text.split("\n")):
                if interpreter.execute_entry(entry) or interpreter.has_ended:
                    break
        except Terminated:
            raise
        except KeyboardInterrupt:
            print_stderr("interrupted")


def _create_key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter")
    def submit_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif is_incomplete(buffer.text) and not buffer.text.rstrip(" ").endswith("\n\n"):
            buffer.newline()
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.newline()

    return bindings


def _open_history() -> History:
    """Open the history file. Entries may contain private data, so only the user may read it."""
    path = user_state_path("neurodl", appauthor=False) / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


class _ReplCompleter(Completer):
    def __init__(self, interpreter: ReplInterpreter) -> None:
        self._interpreter = interpreter

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        prefix = next((match[0] for match in _WORD_PATTERN.finditer(text) if match.end() == len(text)), "")
        descriptions = collect_completions(text.removesuffix(prefix), *self._interpreter.get_source_texts())
        descriptions |= {"why": "keyword"}
        descriptions |= {syntax.split()[0]: description for syntax, description in COMMANDS.items()}
        # The program's own names come first.
        for candidate in sorted(descriptions, key=lambda candidate: (descriptions[candidate] != "name", candidate)):
            if candidate.startswith(prefix):
                yield Completion(candidate, -len(prefix), display_meta=descriptions[candidate])
