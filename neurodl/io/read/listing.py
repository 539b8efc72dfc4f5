"""File listings, as `@files` gives them: one row per file, with its path and its text or image."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from neurodl.errors import DataError
from neurodl.foreign.rows import InputRows
from neurodl.io.read.documents.extraction import DOCUMENT_EXTENSIONS, read_document
from neurodl.io.write import get_extension
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.values.python import from_python
from neurodl.values.types import INTEGERS, Type

_IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_EXTENSIONS


def is_document(path: Path) -> bool:
    return get_extension(path.name) in DOCUMENT_EXTENSIONS


def can_list(types: Sequence[Type]) -> bool:
    match types:
        case (Type.STRING,) | (Type.STRING, Type.STRING) | (Type.TENSOR,):
            return True
        case (label, Type.TENSOR):
            return label is Type.STRING or label in INTEGERS
    return False


def list_files(
    paths: Mapping[str, Path], relation: TypedRelation, origin: str, options: Mapping[str, Any], execution: Execution
) -> tuple[InputRows, list[tuple[str, str]]]:
    """Return a row for each of `paths` that suits `relation`, and under `on_error` the (name, reason) of failures."""
    types, warn = relation.types, execution.progress.warn_once
    if not can_list(types):
        raise DataError(
            f"{origin} names files that are not tables, so `{relation.name}` must hold a path, "
            "a path and a text, or a `Tensor` with at most a path or a number before it"
        )
    if not (names := [name for name, path in paths.items() if is_listed(path, types, origin)]):
        raise DataError(f"{origin} has no {'images' if Type.TENSOR in types else 'text, PDF, docx or HTML files'}")
    if skipped_count := len(paths) - len(names):
        warn(f"{origin}: skipped {skipped_count:,} file{'s' * (skipped_count > 1)} of another kind")
    contents, failures = {}, []
    for name in names:
        try:
            contents[name] = _read_value(paths[name], name, types, options, warn)
        except DataError as error:
            if "on_error" not in options:
                raise
            failures.append((name, str(error)))
        execution.check_limits(f"reading {origin}")
    keys = list(range(1, len(contents) + 1)) if types[0] in INTEGERS else list(contents)
    columns = [keys, list(contents.values())][-len(types) :]
    return InputRows(list(map(partial(from_python, execution.dictionary), columns, types)), len(keys), origin), failures


def is_listed(path: Path, types: Sequence[Type], origin: str) -> bool:
    """Whether a listing with these `types` has a row for `path`. An extension in `origin` is always accepted."""
    if tuple(types) == (Type.STRING,) or (is_image if Type.TENSOR in types else is_document)(path):
        return True
    return bool(path.suffix) and path.suffix.lower() == Path(origin).suffix.lower()


def _read_value(path: Path, name: str, types: Sequence[Type], options: Mapping[str, Any], warn: Callable) -> Any:
    """Return the value of a row's last column: the file's image, its text or its `name`."""
    try:
        if Type.TENSOR in types:
            from neurodl.images import Image

            return Image.from_path(path, name)
        return name if len(types) == 1 else read_document(path, options, warn)
    except OSError as error:
        raise DataError(f"cannot read {name!r}: {error.strerror or error}") from None
