"""Resolves the name of a CLIP model (a directory, a Hub repository or an open_clip name) to its backend."""

import os
import re
from pathlib import Path
from typing import override

from neurodl.errors import ModelError
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend, Origin
from neurodl.models import hub
from neurodl.models.attributes.clip.tasks import OPEN_CLIP_CONFIG, ClipImageTask
from neurodl.models.inference.task_backend import LocalTaskBackend
from neurodl.models.predictors.client import get_shared_backend
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.log_suppression import suppress_library_logs

DEFAULT_MODEL = "ViT-B-32-quickgelu/openai"

_REPOSITORIES = {DEFAULT_MODEL: "timm/vit_base_patch32_clip_224.openai"}
# Matches the names of open_clip's architectures. Importing open_clip to list them would take seconds.
_MODEL_NAME_PATTERN = (
    r"(?i:[cp]lip|siglip)|(^|/)PE-Core-|roberta-(\w+-)?ViT-"
    r"|^(ViT|RN\d|EVA|coca_|convnext_|mammut_|hf-hub:|local-dir:)"
)


def is_clip_model(model: str) -> bool:
    """Recognize a directory by its files, and any other `model` by its name, since it may not be downloaded."""
    directory = Path(os.path.expanduser(model))
    if not os.path.isdir(directory):
        return bool(re.search(_MODEL_NAME_PATTERN, model))
    config_path = directory / "config.json"
    return (directory / OPEN_CLIP_CONFIG).exists() or (
        config_path.is_file() and bool(re.search(rb'"model_type":\s*"clip"', config_path.read_bytes()))
    )


def get_clip_backend(call_site: CallSite, model: str) -> Backend:
    is_named_by_program = model not in map(str, call_site.run.options.model.values())
    model = model.removeprefix("hf-hub:").removeprefix("local-dir:")
    name = _REPOSITORIES.get(model, model)
    if is_named_by_program:
        call_site.run.policy.check_model_path(name, call_site.directory)
    local_path = call_site.directory / name
    location = str(local_path) if os.path.isdir(local_path) else os.path.expanduser(name)
    return get_shared_backend(call_site, (name, location), lambda: _ClipBackend(call_site.run, name, location))


class _ClipBackend(LocalTaskBackend):
    """`location` is a directory, a repository, or an open_clip name that `resolve` replaces with its repository."""

    def __init__(self, execution: Execution, display_name: str, location: str) -> None:
        super().__init__(location, ClipImageTask(), execution)
        self.name, self._display_name = f"clip:{display_name}", display_name

    @override
    def origin(self) -> Origin | None:
        revision = hub.get_revision(self._model)
        is_alias = self._model != self._display_name and not os.path.isdir(self._model)
        return Origin(self._model if is_alias else "", revision) if revision else None

    @override
    def accepts(self, recorded: Origin) -> bool:
        # For an open_clip name, `server` holds the repository, so that a warm run need not import open_clip.
        return hub.get_revision(recorded.server) in (None, recorded.revision)

    @override
    def resolve(self) -> Origin:
        if self._model not in _REPOSITORIES.values():
            with self._execution.progress.track_task(f"looking up {self._display_name}"):
                self._model = _resolve_repository(self._model)
        return super().resolve()


def _resolve_repository(name: str) -> str:
    """Return the repository of open_clip's `ARCHITECTURE/WEIGHTS` or `ARCHITECTURE`. Other names are unchanged."""
    with suppress_library_logs():
        import open_clip

    # OpenAI's own names, such as ViT-B/32, have a slash where open_clip's have a dash.
    architecture, tag = (*re.split("[/:]", re.sub(r"^(ViT-[BL])/", r"\1-", name), maxsplit=1), "")[:2]
    tags = open_clip.list_pretrained_tags_by_model(architecture) if architecture in open_clip.list_models() else []
    if not tags:
        return name
    tag = tag or ("openai" if "openai" in tags else tags[0])
    repository = open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")
    if not repository:
        raise ModelError(f"unknown model {name!r}: open_clip's weights for {architecture} are {', '.join(tags)}")
    return repository.rpartition("/")[0]
