"""`Options`: the settings that control evaluation. Each is a keyword in Python and a flag on the command line."""

from typing import Any

from msgspec import Struct

SCHEDULERS = ("lfp", "dfs", "astar", "beam")
PRECISIONS = ("auto", "int8", "bfloat16", "float16", "float32")


class Options(Struct, frozen=True, kw_only=True):
    provenance: str = "exact"
    k: int = 3
    seed: int = 1234
    min_probability: float = 0.0
    # The maximum number of rounds of each recursion.
    iteration_limit: int | None = None
    stop_at_goal: bool = False
    scheduler: str = "lfp"
    # A model name or object, by predicate. The key None holds the default for each `@gpt` that names no model.
    model: dict[str | None, Any] = {}
    allow: frozenset[str] = frozenset()
    no_files: bool = False
    cache: str | None = None
    no_cache: bool = False
    cached_only: bool = False
    # Whether one run may use answers that a server attributed to different models under one name.
    allow_mixed_models: bool = False
    dry_run: bool = False
    # Whether each step makes all its model calls at once, even those that the result turns out not to need.
    no_early_stopping: bool = False
    max_calls: int | None = None
    # In dollars.
    max_cost: float | None = None
    # The path of the file that names endpoints.
    config: str | None = None
    # By input relation: the size of a random sample that replaces its rows.
    sample: dict[str, int] = {}
    # `local`, `auto` or the address of a Ray cluster.
    cluster: str | None = None
    threads: int | None = None
    # The torch device of local models. None selects a GPU if there is one.
    device: str | None = None
    # The number format of local models. `auto` selects the fastest one for the device.
    precision: str = "auto"
    timeout: float | None = None
    max_memory: int | None = None
    quiet: bool = False
