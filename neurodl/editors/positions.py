"""Converts between character offsets and the Language Server Protocol's line and column positions.

The protocol breaks lines only at line feeds and carriage returns, whereas pygls's documents also break them at
form feeds and Unicode's separators, which a string or a comment may hold.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from lsprotocol import types
from pygls.workspace import PositionCodec


class PositionMap:
    """`text` must use line feeds. `codec` counts columns in the encoding negotiated with the client."""

    def __init__(self, text: str, codec: PositionCodec) -> None:
        self._lines = text.split("\n")
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self._lines[:-1])]
        self._count_units = codec.client_num_units

    def get_position(self, offset: int) -> types.Position:
        line = bisect_right(self._line_starts, offset) - 1
        return types.Position(line, self._count_units(self._lines[line][: offset - self._line_starts[line]]))

    def get_range(self, start: int, end: int) -> types.Range:
        return types.Range(self.get_position(start), self.get_position(end))

    def get_offset(self, position: types.Position) -> int:
        """Return the offset of `position`, which is clamped to the end of its line and of the text."""
        if position.line >= len(self._lines):
            return self._line_starts[-1] + len(self._lines[-1])
        line = self._lines[position.line]
        column = bisect_left(range(len(line)), position.character, key=lambda end: self._count_units(line[:end]))
        return self._line_starts[position.line] + column
