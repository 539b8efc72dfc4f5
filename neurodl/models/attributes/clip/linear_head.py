"""The stored form of a trained linear head, whose weights replace the text embeddings of the labels in `@clip`."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from neurodl.errors import DataError
from neurodl.foreign.signatures import CallSite

HEAD_FILE_NAME = "head.json"


class HeadWeights(Struct):
    model: str
    labels: list[str]
    weights: list[list[float]]
    biases: list[float]

    @property
    def digest(self) -> bytes:
        import hashlib

        return hashlib.sha256(msgspec.json.encode(self)).digest()

    def select_labels(self, call_site: CallSite, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight matrix and the biases of `labels`."""
        index_by_label = {label: index for index, label in enumerate(self.labels)}
        if unknown_labels := [label for label in labels if label not in index_by_label]:
            raise DataError(f"{call_site.span}: the `adapter` was not trained on the label {unknown_labels[0]!r}")
        indices = [index_by_label[label] for label in labels]
        return np.array(self.weights)[indices], np.array(self.biases)[indices]


def read_head(call_site: CallSite, directory: str, model: str) -> HeadWeights:
    path = call_site.run.policy.find_input(directory, call_site.directory) / HEAD_FILE_NAME
    try:
        head = msgspec.json.decode(path.read_bytes(), type=HeadWeights)
        if not len(head.labels) == len(head.biases) == len(np.array(head.weights)):
            raise ValueError("expected one weight vector and one bias for each label")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DataError(f"{call_site.span}: cannot read the adapter {path}: {error}") from None
    if head.model != model:
        raise DataError(f"{call_site.span}: the adapter {path} was trained on {head.model!r}, not on {model!r}")
    return head
