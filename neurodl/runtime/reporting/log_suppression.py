"""Suppresses third-party warnings and log records, only in the threads that are calling those libraries."""

import threading
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any, cast


class _LogSuppressor:
    """A reentrant context manager. Its hooks are installed while any thread is inside, and affect only such threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth_by_thread: Counter[int] = Counter()

    def match(self, _text: str = "") -> bool:
        """Return whether this thread is suppressed. `warnings` calls it in place of a filter's `Pattern.match`."""
        return threading.get_ident() in self._depth_by_thread

    def __enter__(self) -> None:
        import logging

        with self._lock:
            if not self._depth_by_thread:
                # `catch_warnings` would silence all threads, and discard the filters that they add meanwhile.
                self._filters = cast(list[Any], warnings.filters)
                self._filters.insert(0, ("ignore", self, Warning, None, 0))
                # Setting logger levels does not work, because each library resets its level on import.
                self._previous_factory = previous_factory = logging.getLogRecordFactory()

                def make_record(*arguments: Any, **options: Any) -> logging.LogRecord:
                    record = previous_factory(*arguments, **options)
                    if self.match() and (record.levelno or 0) < logging.ERROR:
                        # No handler accepts a level this low.
                        record.levelno = logging.NOTSET - 1
                    return record

                self._factory = make_record
                logging.setLogRecordFactory(make_record)
            self._depth_by_thread[threading.get_ident()] += 1

    def __exit__(self, *_: object) -> None:
        import logging

        with self._lock:
            self._depth_by_thread -= Counter([threading.get_ident()])
            if not self._depth_by_thread:
                if logging.getLogRecordFactory() is self._factory:
                    logging.setLogRecordFactory(self._previous_factory)
                with suppress(ValueError):
                    self._filters.remove(("ignore", self, Warning, None, 0))


_SUPPRESSOR = _LogSuppressor()


def suppress_library_logs() -> _LogSuppressor:
    return _SUPPRESSOR
