"""Snapshot isolation for database inputs: all tables of one file are read in one transaction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution


class DatabaseSnapshots:
    """An execution service. A transaction lasts only while tables are being read, since it may block writers."""

    def __init__(self, execution: Execution) -> None:
        # Returns each `FileSource` that the execution may read, with its relation.
        self.get_planned_inputs: Callable[[], dict[Any, TypedRelation]] = dict
        # The rows, or the error, of each database table that has been read, by source and path.
        self.results: dict[Any, Any] = {}
        # The connection of the current `share_connection` block, once a database reader has opened it.
        self.connection: Any = None
        self._exit_stack = ExitStack()

    @contextmanager
    def share_connection(self) -> Iterator[None]:
        """Within this block, all reads use one connection, which is closed at its end."""
        try:
            with self._exit_stack:
                yield
        finally:
            self.connection = None

    def get_connection(self, begin_transaction: Callable[[], AbstractContextManager[Any]]) -> Any:
        if self.connection is None:
            self.connection = self._exit_stack.enter_context(begin_transaction())
        return self.connection
