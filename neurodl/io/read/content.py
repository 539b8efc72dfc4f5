"""`FileContent`: random access to the bytes of a file or of standard input, with decompression and decoding."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Self

from neurodl.errors import DataError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

STDIN = "-"
_BLOCK_BYTES = 1 << 22
# A block must not start with a byte-order mark, which a parser would drop.
_LINE_END = rb"\n(?=[^\xef])"
_FALLBACK_ENCODING = "cp1252"
_ENCODING_HINT = "set the `@file` option `encoding` to select another encoding"


class FileContent:
    """Readable any number of times, from any thread. If `data` is given, it is read instead of `path`."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self.path, self.data = path, data
        self.origin = "standard input" if str(path) == STDIN else str(path)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """A stream that can be read only once, such as a pipe, is loaded into memory."""
        if str(path) == STDIN:
            return cls(path, sys.stdin.buffer.read() if sys.stdin else b"")
        return cls(path, None if path.is_file() and os.path.getsize(path) else path.read_bytes())

    @property
    def size(self) -> int:
        return os.path.getsize(self.path) if self.data is None else len(self.data)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if self.data is not None:
            return self.data[start:stop]
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def split_blocks(self, start: int = 0, boundary: bytes = _LINE_END, block_size: int = 0) -> list[tuple[int, int]]:
        """Return the (start, stop) offsets of blocks. Each block but the last ends with a match of `boundary`."""
        boundaries, block_size, total_size = [start], block_size or _BLOCK_BYTES, self.size
        for offset in range(start + block_size, total_size, block_size):
            if match := re.search(boundary, self.read(offset, offset + min(block_size, 4096))):
                boundaries.append(offset + match.end())
        return list(pairwise([*boundaries, total_size]))

    def iter_blocks(self, start: int = 0) -> Iterator[bytes]:
        """Yield the bytes from offset `start`, in blocks of whole lines."""
        return (self.read(*block) for block in self.split_blocks(start))

    def decompress_content(self) -> FileContent:
        """Decompress gzip or Zstandard content, which its magic number identifies."""
        # A Zstandard file may start with a skippable frame, as those of `pzstd` do.
        if not (match := re.match(rb"(\x1f\x8b)|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", self.read(0, 4))):
            return self
        name, error_name = ("gzip", "BadGzipFile") if match[1] else ("zstd", "ZstdError")
        codec = import_module(f"compression.{name}")
        try:
            return FileContent(self.path, codec.decompress(self.read()))
        except (EOFError, zlib.error, getattr(codec, error_name)) as error:
            raise DataError(f"{self.origin} is a damaged {name} file: {error}") from None

    def decode_text(self, encoding: str | None, warn: Callable[[str], None], fallback: str = _FALLBACK_ENCODING) -> str:
        """Decode with `encoding` if it is given, else by a byte-order mark, else as UTF-8, else as `fallback`."""
        if not encoding:
            return str(self._detect_encoding(warn, fallback))
        try:
            return str(self.read(), encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise DataError(f"{self.origin} is not {encoding} ({error}); {_ENCODING_HINT}") from None

    def to_utf8(self, encoding: str | None, warn: Callable[[str], None]) -> FileContent:
        """Return the content in UTF-8 without a byte-order mark. It is copied only if it has to be converted."""
        if encoding:
            return FileContent(self.path, self.decode_text(encoding, warn).encode(errors="backslashreplace"))
        if all(map(bytes.isascii, self.iter_blocks())):
            return self
        match = self._detect_encoding(warn)
        return self if match.encoding == "utf_8" and not match.bom else FileContent(self.path, str(match).encode())

    def _detect_encoding(self, warn: Callable[[str], None], fallback: str = _FALLBACK_ENCODING) -> CharsetMatch:
        from charset_normalizer import from_bytes

        # With a sample of one character, the first encoding that can decode the file wins, without statistics.
        match = from_bytes(
            self.read(),
            steps=1,
            chunk_size=1,
            threshold=float("inf"),
            cp_isolation=["utf_8", "utf_16", "utf_32", fallback],
            preemptive_behaviour=False,
        ).best()
        if match is None:
            raise DataError(f"{self.origin} is not text in UTF-8, UTF-16 or {fallback}; {_ENCODING_HINT}")
        if match.encoding == _FALLBACK_ENCODING:
            warn(f"{self.origin} is not UTF-8, and was read as Windows-1252; {_ENCODING_HINT}")
        return match
