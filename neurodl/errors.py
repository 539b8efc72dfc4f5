"""The exceptions and warnings that neurodl raises, and locations in source text."""

from msgspec import Struct


class Source(Struct, frozen=True, eq=False):
    """The text of one program file. `name` is its path as the user wrote it, or a label such as `<string>`."""

    name: str
    text: str
    # The prefix of the names in a file that is imported into a module, such as `g.`.
    namespace: str = ""

    def __repr__(self) -> str:
        return f"Source({self.name!r})"


class Span(Struct, frozen=True):
    """The half-open range of characters `start:end` in `source`. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class Error(Exception):
    """The base class of every error that neurodl reports. Its message can be shown to a user as it is."""

    exit_status = 1


class DataError(Error):
    """A file, a row or a computed value is invalid."""


class UsageError(Error):
    """An option is unknown or malformed, or conflicts with another."""

    exit_status = 2


class ModelError(Error):
    """A model could not be loaded, or failed to answer."""

    exit_status = 3


class LimitError(Error):
    """The run reached a limit on calls, time, memory or size."""

    exit_status = 3


class NeurodlWarning(UserWarning):
    """The category of every warning that neurodl issues through `warnings.warn`."""
