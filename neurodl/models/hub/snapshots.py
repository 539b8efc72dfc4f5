"""Inspects the models on this machine: their snapshots in the Hub cache, weight files and revisions."""

import fnmatch
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from neurodl.errors import ModelError

WEIGHT_INDEX = "model.safetensors.index.json"
TRANSFORMERS_WEIGHTS = ("model.safetensors", WEIGHT_INDEX)
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.spm", "*.tiktoken", "vocab*.txt", "merges.txt")
# Sentence Transformers and diffusers list a model's subdirectories in these files.
_COMPONENT_INDEX_FILES = ("modules.json", "model_index.json")
REPOSITORY_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_MAX_FULLY_HASHED_BYTES = 4 << 20

# The size of each file in a repository, by its path.
type Listing = dict[str, int]


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _ListedFile(msgspec.Struct):
    size: int


class _StoredListing(msgspec.Struct):
    files: dict[str, _ListedFile]


def get_revision(name: str) -> str | None:
    """Return the fingerprint of a directory or the commit of a snapshot, or None if `name` is not downloaded.

    A warm run calls this, so it reads the Hub's documented cache layout and imports no library.
    """
    if os.path.isdir(name):
        return _compute_fingerprint(Path(name))
    if not REPOSITORY_NAME.fullmatch(name):
        return None
    try:
        return (get_repository_directory(name) / "refs" / "main").read_text().strip() or None
    except OSError:
        return None


def find_snapshot(name: str) -> Path | None:
    """Return the directory of the downloaded files of the repository `name`, which is named after their commit."""
    commit = None if os.path.isdir(name) else get_revision(name)
    return get_repository_directory(name) / "snapshots" / commit if commit else None


def read_listing(snapshot: Path) -> Listing | None:
    """`snapshot_download` stores listings under `trees`, and `write_listing` in the same format."""
    for directory_name in "neurodl", "trees":
        with suppress(OSError, msgspec.DecodeError):
            content = (snapshot.parents[1] / directory_name / f"{snapshot.name}.json").read_bytes()
            files = msgspec.json.decode(content, type=_StoredListing).files
            return {path: file.size for path, file in files.items()}
    return None


def write_listing(snapshot: Path, listing: Listing) -> None:
    path = snapshot.parents[1] / "neurodl" / f"{snapshot.name}.json"
    files = {file: _ListedFile(size) for file, size in listing.items()}
    # A cache may be read-only.
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(msgspec.json.encode(_StoredListing(files)))


def is_absent(snapshot: Path, file: str) -> bool:
    """Whether the repository is known not to have `file`."""
    if listing := read_listing(snapshot):
        return file not in listing
    return (snapshot.parents[1] / ".no_exist" / snapshot.name / file).exists()


def list_weight_files(directory: Path, weights: Sequence[str] = TRANSFORMERS_WEIGHTS) -> list[str]:
    """Return the first of `weights` that exists in `directory` or, if that is an index, the shards that it lists."""
    for file in weights:
        try:
            if file != WEIGHT_INDEX:
                (directory / file).stat()
                return [file]
            index = msgspec.json.decode((directory / file).read_bytes(), type=_WeightIndex)
        except FileNotFoundError:
            continue
        except (OSError, msgspec.DecodeError) as error:
            raise ModelError(f"cannot read {directory / file}: {error}") from None
        shards = sorted(set(index.weight_map.values()))
        for shard in shards:
            if not re.fullmatch(r"[^/\\:]+\.safetensors", shard):
                raise ModelError(
                    f"{directory / file} names {shard!r}, which is not a safetensors file in its directory"
                )
        return shards
    return []


def has_weights(directory: Path, weights: Sequence[str]) -> bool:
    files = list_weight_files(directory, weights)
    return bool(files) and all((directory / file).exists() for file in files)


def to_absolute_name(name: str) -> str:
    """Return a form of the model name `name` that does not depend on the working directory."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def estimate_loaded_bytes(directory: Path) -> int:
    """Return an upper bound on the memory of the model, whose 16-bit weights may be loaded as float32."""
    return 2 * sum(path.stat().st_size for path in directory.rglob("*") if path.suffix in (".safetensors", ".bin"))


def get_repository_directory(name: str) -> Path:
    return _get_cache_directory("hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") / f"models--{name.replace('/', '--')}"


def get_assets_directory() -> Path:
    """Return the directory for files that are derived from models, in the Hub client's cache for such files."""
    return _get_cache_directory("assets", "HF_ASSETS_CACHE") / "neurodl"


def _get_cache_directory(name: str, *variables: str) -> Path:
    get_variable = os.environ.get
    home = get_variable("HF_HOME") or os.path.join(get_variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    directory = next(filter(None, map(get_variable, variables)), os.path.join(home, name))
    return Path(os.path.expandvars(os.path.expanduser(directory)))


def _compute_fingerprint(directory: Path) -> str:
    """Hash the model's files. A large file contributes only its size, its modification time and its last 64 KiB."""
    import hashlib

    hasher = hashlib.sha256()
    try:
        for path in sorted([*directory.iterdir(), *(directory.glob("*/*") if _has_components(directory) else ())]):
            if path.is_file() and matches_any(path.name, (*SMALL_FILES, "*.safetensors")):
                file_stat = path.stat()
                is_large = file_stat.st_size > _MAX_FULLY_HASHED_BYTES
                hasher.update(ascii((path.name, file_stat.st_size, file_stat.st_mtime_ns if is_large else 0)).encode())
                with path.open("rb") as file:
                    file.seek(file_stat.st_size - (1 << 16) if is_large else 0)
                    hasher.update(file.read())
    except OSError as error:
        raise ModelError(f"cannot read the model in {directory}: {error}") from None
    return hasher.hexdigest()[:40]


def matches_any(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(file, pattern) for pattern in patterns)


def _has_components(directory: Path) -> bool:
    return any((directory / name).exists() for name in _COMPONENT_INDEX_FILES)
