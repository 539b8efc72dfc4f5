"""Registers the built-in image functions. One kernel serves them all, and runs each distinct call once."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.errors import DataError
from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite, Generic, ParameterType, Signature
from neurodl.images import storage
from neurodl.images.image import Image, as_image
from neurodl.values.types import FLOATS, Type

# Maps the constants of one call to its result, or to None if the call fails.
type Operation = Callable[..., Any]


def _define_function(
    name: str,
    parameters: tuple[ParameterType, ...],
    doc: str,
    *,
    io_operation: Operation | None = None,
    optional: int = 0,
    result: Type = Type.TENSOR,
    cost: float = 0.01,
    threads: int = 1,
    has_side_effects: bool = False,
) -> Function:
    """Return a built-in that calls `io_operation(call_site, ...)`, or else the function `name` in `editing`."""

    def run_kernel(call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
        dictionary, types = call_site.run.dictionary, call_site.types[:-1]
        columns = np.broadcast_arrays(*arguments)
        # The calls on one image become adjacent, so that the image is decoded once.
        call_ids, first_row_indices = group_rows(list(map(dictionary.encode_values, columns, types)), len(columns[0]))
        constants = [
            dictionary.to_constants(column[first_row_indices], type_)
            for column, type_ in zip(columns, types, strict=True)
        ]
        operation = partial(io_operation, call_site) if io_operation else _load_edit(name.removeprefix("$"))
        results, thread_count = [], min(threads, call_site.run.options.threads or threads)
        try:
            with call_site.run.progress.track_task(name, len(first_row_indices)) as advance:
                for value in _map_in_threads(operation, constants, thread_count):
                    results.append(value)
                    advance(1)
                    call_site.run.check_limits(f"computing `{name}`")
        except DataError as error:
            raise DataError(f"{call_site.span}: `{name}`: {error}") from None
        success_mask = np.array([value is not None for value in results])
        codes = np.zeros(len(results), dtype=np.int64)
        codes[success_mask] = dictionary.intern_objects([value for value in results if value is not None])
        return codes[call_ids], None if success_mask.all() else success_mask[call_ids]

    signature = Signature(parameters, result, optional)
    return Function(name, (signature,), run_kernel, doc, cost, has_side_effects=has_side_effects)


def _map_in_threads(operation: Operation, columns: list[list[Any]], thread_count: int) -> Iterator[Any]:
    # For a few calls, starting threads takes longer than the calls do.
    if thread_count == 1 or len(columns[0]) <= 4:
        yield from map(operation, *columns)
        return
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from executor.map(operation, *columns)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _load_edit(name: str) -> Operation:
    # Imported on use, because it imports Pillow.
    from neurodl.images import editing

    decode = lru_cache(1)(lambda tensor: as_image(tensor).pil())

    def apply_edit(tensor: Any, *arguments: Any) -> Image | None:
        edited = getattr(editing, name)(decode(tensor), *arguments)
        return None if edited is None else Image(np.asarray(edited))

    return apply_edit


_IMAGE, _TEXT = Type.TENSOR, Type.STRING
_IMAGE_AND_BOX = (_IMAGE, Type.U32, Type.U32, Type.U32, Type.U32)

_DEFINITIONS = (
    _define_function(
        "$load_image",
        (_TEXT,),
        "The image in a file, in the program's directory or the working directory",
        io_operation=storage.load_image,
        cost=0.001,
        threads=min(os.cpu_count() or 1, 8),
    ),
    _define_function(
        "$load_image_url",
        (_TEXT,),
        "The image at an http or https URL; needs `--allow network`",
        io_operation=storage.load_image_url,
        cost=0.2,
        threads=8,
    ),
    _define_function(
        "$save_image",
        (_IMAGE, _TEXT),
        "Writes the image to a file, and returns its path",
        io_operation=storage.save_image,
        optional=1,
        result=_TEXT,
        # Higher than any model's cost, so that a file is written only for a row that has passed every test.
        cost=100,
        has_side_effects=True,
    ),
    _define_function(
        "$crop_image",
        (*_IMAGE_AND_BOX, _TEXT),
        "The box (x, y, w, h), one side of its centre, or the box scaled; fails if that is empty",
        optional=1,
    ),
    _define_function(
        "$tag_image",
        (*_IMAGE_AND_BOX, _TEXT, _TEXT, Type.U32, Type.U32, Generic("", FLOATS)),
        "A copy with the box drawn, given a label, colour, line width, font size and scale",
        optional=5,
    ),
    _define_function("$color_pop", (_IMAGE, _IMAGE), "A copy turned grey outside the mask"),
    _define_function("$bg_blur", (_IMAGE, _IMAGE), "A copy blurred outside the mask"),
)
FUNCTIONS = {function.name: function for function in _DEFINITIONS}
