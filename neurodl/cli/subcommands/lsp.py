"""`neurodl lsp`: runs the language server over standard input and output."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout, suppress

SUMMARY = "serve an editor over the Language Server Protocol"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="use standard input and output (the only transport)")


def run_command(arguments: Namespace) -> int:
    from neurodl.editors.server import NeurodlLanguageServer

    # `main` disables garbage collection during start-up.
    gc.enable()
    server = NeurodlLanguageServer()
    # The server closes its stream, so it gets a duplicate. Output from plugins must not corrupt the protocol.
    with open(os.dup(sys.stdout.fileno()), "wb") as stream, redirect_stdout(sys.stderr), suppress(SystemExit):
        server.start_io(sys.stdin.buffer, stream)
    return 0 if server.was_shut_down else 1
