"""Downloads a model from the Hugging Face Hub: only its configurations, tokenizers and weights, and never code."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from neurodl.errors import Error, ModelError
from neurodl.models.hub import snapshots
from neurodl.models.hub.model_cache import get_first_line, get_lock
from neurodl.models.hub.snapshots import (
    SMALL_FILES,
    TRANSFORMERS_WEIGHTS,
    WEIGHT_INDEX,
    Listing,
    is_absent,
    matches_any,
)
from neurodl.runtime.reporting.log_suppression import suppress_library_logs
from neurodl.runtime.reporting.progress import Progress

LISTING_TIMEOUT_SECONDS = 20
# The timeout if the existing snapshot is usable without the listing.
_OPTIONAL_LISTING_TIMEOUT_SECONDS = 5
# The default models that may have only pickled weights. No other repository is ever unpickled.
_PICKLED_REPOSITORIES = ("dandelin/vilt-b32-finetuned-vqa", "vinid/plip")
# Besides its weights, a loadable snapshot has at least one such file.
_PREPROCESSOR_FILE = re.compile(r"model_index|token|vocab|preprocessor_|adapter_config|open_clip_config|.*\.model$")


def fetch_model(
    name: str, progress: Progress, weights: Sequence[str] = TRANSFORMERS_WEIGHTS, required_patterns: Sequence[str] = ()
) -> Path:
    """Return the directory of the model `name`, after downloading its missing files.

    `weights` are file names, of which the first that exists is used. `required_patterns` match further files to
    download. A downloaded model is never updated, so `get_revision` describes the returned files.
    """
    if os.path.isdir(name):
        if not snapshots.has_weights(Path(name), weights):
            raise _build_no_weights_error(name, weights)
        return Path(name)
    if not snapshots.REPOSITORY_NAME.fullmatch(name):
        raise ModelError(f"unknown model {name!r}: there is no such directory, and it is not a Hugging Face name")
    if name in _PICKLED_REPOSITORIES:
        weights = (*weights, "pytorch_model.bin")
    with get_lock(("fetch", name)):
        snapshot = snapshots.find_snapshot(name)
        is_loadable = bool(
            snapshot
            and snapshots.has_weights(snapshot, weights)
            and any(map(_PREPROCESSOR_FILE.match, os.listdir(snapshot)))
        )
        # Another program may have downloaded only some files, which only the repository's listing shows.
        listing = snapshots.read_listing(snapshot) if snapshot else None
        try:
            if not listing:
                timeout_seconds = _OPTIONAL_LISTING_TIMEOUT_SECONDS if is_loadable else LISTING_TIMEOUT_SECONDS
                listing = _request_listing(name, snapshot.name if snapshot else None, timeout_seconds)
                if snapshot:
                    snapshots.write_listing(snapshot, listing)
            return _download_missing_files(name, snapshot, listing, weights, required_patterns, progress)
        except Error:
            raise
        except Exception as error:
            if not (snapshot and is_loadable):
                raise _build_download_error(name, error) from error
            if missing_file := _find_missing_file(snapshot, listing, required_patterns):
                raise ModelError(
                    f"the downloaded copy of the model {name} has no {missing_file}, and Hugging Face is "
                    f"unreachable ({get_first_line(error)}); run once online or, if the model has no such file, "
                    f"name {snapshot} as the model"
                ) from error
            return snapshot


def _find_missing_file(snapshot: Path, listing: Listing | None, required_patterns: Sequence[str]) -> str | None:
    """Return a missing file without which the model would load, but give wrong answers."""
    if listing:
        required_files = [file for file in listing if matches_any(file, (*required_patterns, "chat_template.*"))]
    else:
        required_files = [file for file in required_patterns if "*" not in file and not is_absent(snapshot, file)]
    return next((file for file in required_files if not (snapshot / file).exists()), None)


def _build_no_weights_error(name: str, weights: Sequence[str]) -> ModelError:
    return ModelError(
        f"cannot load the model {name}: it has no {weights[0]}, nor all the files of a {WEIGHT_INDEX}; "
        "only safetensors weights are read, as the other formats can run code"
    )


def _request_listing(name: str, commit: str | None, timeout_seconds: float) -> Listing:
    """`list_repo_tree` has no timeout, so it runs in a daemon thread."""
    from concurrent.futures import Future, wait

    with suppress_library_logs():
        from huggingface_hub import HfApi, RepoFile

    future: Future[Listing] = Future()

    def list_files() -> None:
        try:
            with suppress_library_logs():
                entries = list(HfApi().list_repo_tree(name, revision=commit, recursive=True))
            future.set_result({entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)})
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=list_files, name="neurodl-hub-listing", daemon=True).start()
    if not wait([future], timeout_seconds).done:
        raise TimeoutError(f"the request for its files timed out after {timeout_seconds:g} s")
    return future.result()


def _download_missing_files(
    name: str,
    snapshot: Path | None,
    listing: Listing,
    weights: Sequence[str],
    required_patterns: Sequence[str],
    progress: Progress,
) -> Path:
    def is_missing(file: str) -> bool:
        return not (snapshot and (snapshot / file).exists())

    weight_file = next((file for file in weights if file in listing), None)
    if not weight_file:
        raise _build_no_weights_error(name, weights)
    weight_files = [weight_file]
    if weight_file == WEIGHT_INDEX:
        if not snapshot or is_missing(WEIGHT_INDEX):
            snapshot = _download_file(name, snapshot, WEIGHT_INDEX, lambda megabytes: None)
        weight_files = snapshots.list_weight_files(snapshot, [WEIGHT_INDEX])
        if not listing.keys() >= set(weight_files):
            raise _build_no_weights_error(name, weights)
    small_files = [file for file in listing if matches_any(file, required_patterns if "/" in file else SMALL_FILES)]
    # The weights come last, so that a snapshot that has them is loadable.
    files = [file for file in small_files if file not in weight_files] + weight_files
    if missing_files := list(filter(is_missing, files)):
        megabytes = max(round(sum(listing[file] for file in missing_files) / 1e6), 1)
        cache_directory = snapshots.get_repository_directory(name).parent
        progress.print_note(f"Downloading the model {name} ({megabytes:,} MB) to {cache_directory}. This happens once.")
        with progress.track_task(f"downloading {name}", megabytes, "MB") as advance:
            for file in missing_files:
                snapshot = _download_file(name, snapshot, file, advance)
        assert snapshot
        snapshots.write_listing(snapshot, listing)
    assert snapshot
    return snapshot


def _download_file(name: str, snapshot: Path | None, file: str, advance: Callable[[float], None]) -> Path:
    """Download `file` into `snapshot`, or into that of the main branch if it is None, and return the snapshot."""
    with suppress_library_logs():
        from unittest.mock import patch

        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.utils import tqdm

        class ByteCounter(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **{**options, "disable": True})

            def update(self, size: float | None = 1) -> None:
                advance((size or 0) / 1e6)

            def update_transfer(self, *_: object, **__: object) -> None:
                """Without this method, Xet passes each byte to `update` twice: received, and written."""

            set_transfer_postfix_str = update_transfer

        # The variable overrides the argument `etag_timeout`, and `select` rejects a timeout above 2**31 ms.
        with patch.object(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 2**21)):
            path = hf_hub_download(
                name,
                file,
                revision=snapshot.name if snapshot else None,
                cache_dir=snapshots.get_repository_directory(name).parent,
                tqdm_class=ByteCounter,
            )
    return Path(path).parents[file.count("/")]


def _build_download_error(name: str, error: Exception) -> ModelError:
    from huggingface_hub import errors

    # The name of an endpoint has no slash.
    hint = "" if "/" in name else f"; if it is an endpoint, define `[endpoints.{name}]` in the file of `--config`"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"the model {name} is gated: accept its terms on Hugging Face, then `hf auth login`")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return ModelError(
            f"unknown model {name!r}: there is no such directory, and Hugging Face has no accessible model of that "
            f"name; check its spelling or, if it is private, log in with `hf auth login`{hint}"
        )
    return ModelError(f"cannot download the model {name}: {get_first_line(error).rstrip('.')}{hint}")
