"""Keeps the int8 weights of a checkpoint in a safetensors file, so that only the first run converts them.

The store is optional: a missing, stale or corrupt file is ignored, and so is a failure to write one.
"""

import ctypes
import hashlib
import mmap
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from neurodl.models import hub
from neurodl.models.inference.precision.int8_linear import QuantizedWeight, has_saturating_products, pack_levels
from neurodl.runtime.filesystem.temporary_files import track_temporary_file

# Increase this when `quantize_layers` changes its results.
_FORMAT_VERSION = 2
# Fewer weights are converted in a fraction of a second.
_MIN_STORED_BYTES = 32 << 20
_TEMPORARY_FILE_TTL_SECONDS = 3600

# By layer name: the packed levels, and their row checksums.
type _PackedLevels = dict[str, tuple[Any, Any]]

_preloads: dict[Path, Future[_PackedLevels]] = {}


@contextmanager
def preload_weights(directory: Path) -> Iterator[None]:
    """Pack the stored weights of `directory` on a thread, while the block imports transformers and builds the model."""
    paths = []
    with suppress(OSError):
        prefix = _get_path_prefix(directory)
        paths = sorted(prefix.parent.glob(f"{prefix.name}-*.safetensors"), key=os.path.getmtime)[-1:]
    with ThreadPoolExecutor(1) as executor:
        _preloads.update((path, executor.submit(_read_packed_levels, path)) for path in paths)
        try:
            yield
        finally:
            for path in paths:
                _preloads.pop(path, None)


def _get_path_prefix(directory: Path) -> Path:
    # Machines with different processors may share the store.
    return hub.get_assets_directory() / "int8" / _compute_digest(os.path.realpath(directory), has_saturating_products())


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def _read_packed_levels(path: Path) -> _PackedLevels:
    packed_levels = {}
    with safe_open(path, "pt") as file:
        for key in file.offset_keys():
            name, _, field = key.rpartition(".")
            if field == "levels":
                levels = file.get_tensor(key)
                packed_levels[name] = pack_levels(levels), _sum_words(levels)
                discard_pages(levels)
    return packed_levels


class WeightStore:
    """The stored weights of the checkpoint in `directory`, for the layers with the given names and shapes."""

    def __init__(self, directory: Path, shapes: Mapping[str, tuple[int, int]]) -> None:
        self._names, source = list(shapes), os.path.realpath(directory)
        self._byte_count = sum(rows * columns for rows, columns in shapes.values())
        self._path = Path(f"{_get_path_prefix(directory)}-{_compute_digest(shapes)}.safetensors")
        # Unlike the model's revision, this detects a weight file that was replaced with its modification time kept.
        files = sorted((path.name, path.stat()) for path in directory.iterdir() if path.is_file())
        versions = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files]
        self._metadata = {"source": os.fsencode(source).hex(), "version": ascii((_FORMAT_VERSION, versions))}

    def read_weights(self) -> dict[str, QuantizedWeight] | None:
        """Return weights with packed levels, or None if there is no valid file."""
        preload = _preloads.pop(self._path, None)
        with suppress(OSError, SafetensorError, RuntimeError, KeyError), safe_open(self._path, "pt") as file:
            metadata = file.metadata() or {}
            if self._metadata.items() <= metadata.items():
                packed_levels = preload.result() if preload else _read_packed_levels(self._path)
                weights = {}
                checked_tensors: list[Any] = []
                for name in self._names:
                    levels, row_checksums = packed_levels[name]
                    tensors = [file.get_tensor(f"{name}.{field}") for field in QuantizedWeight._fields[1:]]
                    weights[name] = QuantizedWeight(levels, *tensors)
                    checked_tensors += row_checksums, *tensors
                return weights if metadata["checksum"] == _compute_checksum(checked_tensors) else None
        return None

    def write_weights(self, weights: Mapping[str, QuantizedWeight]) -> None:
        if self._byte_count < _MIN_STORED_BYTES:
            return
        tensors = {f"{name}.{field}": part for name in weights for field, part in weights[name]._asdict().items()}
        checksum = _compute_checksum(part for levels, *rest in weights.values() for part in (_sum_words(levels), *rest))
        temporary_path = self._path.with_suffix(f".{os.urandom(6).hex()}.tmp")
        with suppress(OSError, SafetensorError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            _delete_orphans(self._path.parent)
            # The answer cache and the outputs may need the same disk.
            if shutil.disk_usage(self._path.parent).free > 2 * self._byte_count:
                with track_temporary_file(temporary_path):
                    save_file(tensors, temporary_path, self._metadata | {"checksum": checksum})
                    temporary_path.replace(self._path)


def _sum_words(levels: Any) -> Any:
    """Return the sum of each row's 64-bit words. Unlike a hash, it is computed at memory bandwidth."""
    return levels.view(torch.int64).sum(1)


def _compute_checksum(tensors: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def _delete_orphans(directory: Path) -> None:
    """Delete the files of checkpoints that no longer exist, and the temporary files of killed processes."""
    for path in directory.iterdir():
        with suppress(OSError, SafetensorError, KeyError, ValueError):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    metadata: Any = file.metadata() or {}
                is_orphan = not os.path.isdir(bytes.fromhex(metadata["source"]))
            else:
                is_orphan = time.time() - path.stat().st_mtime > _TEMPORARY_FILE_TTL_SECONDS
            if is_orphan:
                path.unlink()


def discard_pages(tensor: Any) -> None:
    """Release the memory of `tensor`, whose content becomes undefined.

    Deleting a memory-mapped tensor releases nothing while any other tensor of its file is alive.
    """
    if sys.platform != "win32" and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
