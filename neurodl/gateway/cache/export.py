"""Reads and writes cache exports: JSON Lines with a header, task and answer records, and a checksummed footer."""

from collections.abc import Iterator
from itertools import batched, groupby
from typing import Annotated, BinaryIO
from zlib import crc32

import msgspec
from msgspec import Meta, Raw, Struct

from neurodl.errors import DataError
from neurodl.gateway.backend import Origin
from neurodl.gateway.cache.store import AnswerCache
from neurodl.gateway.cache.tables import CacheScope, CorruptionError
from neurodl.gateway.questions import KEY_BYTES

FORMAT_VERSION = 2
_MAX_LINE_BYTES = 256 << 20
_ANSWERS_PER_INSERT = 1000

type Digest = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class _HeaderRecord(Struct, tag="neurodl-cache"):
    format: int


class _TaskRecord(Struct, tag="task", omit_defaults=True):
    """The task of the answer records that follow it."""

    model: str
    server: str
    revision: str
    digest: Digest
    response_model: str = ""


class _AnswerRecord(Struct, tag="answer"):
    key: Digest
    answer: Raw


class _FooterRecord(Struct, tag="end"):
    answers: int
    # CRC-32 of all earlier lines. Format 1 has none.
    checksum: int | None = None


def _update_checksum(checksum: int, line: bytes) -> int:
    # Git may convert the line endings of an export.
    return crc32(line.rstrip(b"\r\n"), checksum)


def write_export(cache: AnswerCache, file: BinaryIO) -> int:
    """Return the number of answers written."""
    cache.verify_integrity()
    encode = msgspec.json.Encoder().encode
    answer_count = checksum = 0

    def write_record(record: Struct) -> None:
        nonlocal checksum
        file.write(line := encode(record) + b"\n")
        checksum = _update_checksum(checksum, line)

    write_record(_HeaderRecord(FORMAT_VERSION))
    for task, answers in cache.iter_tasks():
        write_record(_TaskRecord(task.model, task.server, task.revision, task.digest, task.response_model))
        for key, answer in answers:
            write_record(_AnswerRecord(key, Raw(answer)))
            answer_count += 1
    write_record(_FooterRecord(answer_count, checksum))
    return answer_count


def read_export(cache: AnswerCache, file: BinaryIO, file_name: str) -> int:
    """Import all answers of the export in `file` in one transaction, and return their number."""
    first_line = file.readline(1024)
    try:
        # Only a union makes msgspec require the tag.
        header = msgspec.json.decode(first_line, type=_HeaderRecord | _FooterRecord)
    except msgspec.DecodeError, UnicodeDecodeError:
        header = None
    if not isinstance(header, _HeaderRecord) or header.format < 1:
        raise DataError(f"{file_name} is not an export of a neurodl cache")
    if header.format > FORMAT_VERSION:
        raise DataError(
            f"{file_name} is from a newer release of neurodl (format {header.format}; "
            f"this release reads up to {FORMAT_VERSION})"
        )
    cache.verify_integrity()
    answer_count = 0
    with cache.begin_write():
        records = _iter_answers(file, header.format, _update_checksum(0, first_line))
        try:
            for task, task_records in groupby(records, key=lambda pair: pair[0]):
                scope = CacheScope(task.model, Origin(task.server, task.revision), task.digest)
                for chunk in batched(task_records, _ANSWERS_PER_INSERT, strict=False):
                    answers = [(record.key, bytes(record.answer)) for _, record in chunk]
                    cache.store_answers(scope, task.response_model, answers)
                    answer_count += len(answers)
        except CorruptionError as error:
            raise DataError(f"{file_name} is corrupt ({error}), so nothing was imported") from None
    return answer_count


def _iter_answers(file: BinaryIO, version: int, checksum: int) -> Iterator[tuple[_TaskRecord, _AnswerRecord]]:
    """Yield each answer after the header, whose CRC-32 is `checksum`. Raise `CorruptionError` for invalid content."""
    decode = msgspec.json.Decoder(_TaskRecord | _AnswerRecord | _FooterRecord).decode
    task, answer_count = None, 0
    for line_number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 2):
        try:
            record = decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CorruptionError(f"line {line_number}: {error}") from None
        if isinstance(record, _TaskRecord):
            task = record
        elif isinstance(record, _FooterRecord):
            if record.answers != answer_count or file.read(1024).strip():
                raise CorruptionError(f"line {line_number}: expected the last line, with a count of {answer_count:,}")
            if version > 1 and record.checksum != checksum:
                raise CorruptionError("it fails its checksum")
            return
        elif task is None or bytes(record.answer) == b"null":
            raise CorruptionError(f"line {line_number}: the answer is null or has no task")
        else:
            answer_count += 1
            yield task, record
        checksum = _update_checksum(checksum, line)
    raise CorruptionError("it is truncated")
