"""Downloads local models, identifies their revisions, and caches the loaded models of this process.

The name of a model is a directory if one exists, and otherwise a repository on the Hugging Face Hub.
"""

from neurodl.models.hub.download import fetch_model
from neurodl.models.hub.model_cache import guard_inference, preserve_random_state, select_device, use_model
from neurodl.models.hub.snapshots import (
    TRANSFORMERS_WEIGHTS,
    estimate_loaded_bytes,
    find_snapshot,
    get_assets_directory,
    get_revision,
    is_absent,
    list_weight_files,
    to_absolute_name,
)

__all__ = [
    "TRANSFORMERS_WEIGHTS",
    "estimate_loaded_bytes",
    "fetch_model",
    "find_snapshot",
    "get_assets_directory",
    "get_revision",
    "guard_inference",
    "is_absent",
    "list_weight_files",
    "preserve_random_state",
    "select_device",
    "to_absolute_name",
    "use_model",
]
