"""`Database`: the state of an evaluation that can outlive one `Execution`."""

from typing import Any

from msgspec import Struct, field

from neurodl.runtime.entities import EntityStore
from neurodl.values.dictionary import ValueDictionary


class Database(Struct, frozen=True, eq=False, kw_only=True):
    """The values, entities and model answers that evaluation accumulates.

    Each field defaults to empty, so `Database(model_answers=other.model_answers)` shares only the answers of `other`.
    """

    dictionary: ValueDictionary = field(default_factory=ValueDictionary)
    # Its rows are encoded with `dictionary`.
    entities: EntityStore = field(default_factory=EntityStore)
    # By model name: the answers and failures that are not in the answer cache. The gateway defines the values.
    model_answers: dict[str, Any] = {}
