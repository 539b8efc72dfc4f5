"""The predictor of `@clip`: a softmax over the dot products of an image's embedding and its labels' embeddings.

Only the embeddings are model calls, so images and labels are cached independently of each other.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend, GatewayResults
from neurodl.models.attributes.clip.backend import get_clip_backend
from neurodl.models.attributes.clip.linear_head import read_head
from neurodl.models.attributes.clip.tasks import ClipImageTask, ClipTextTask
from neurodl.models.predictors.client import ValueBackend, describe_values
from neurodl.models.predictors.known_answers import Row
from neurodl.models.predictors.predictor import Predictor
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

LABEL_PLACEHOLDER = "{{}}"
_ROWS_PER_MATMUL = 4096

type Labels = tuple[str, ...]


class ClipPredictor(Predictor, frozen=True, kw_only=True):
    # If this is empty, the labels come from the one input relation, or else from the second bound column.
    labels: Labels
    prompt: str
    # The directory of a linear head.
    adapter: str | None

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        dictionary = call_site.run.dictionary
        images = dictionary.to_constants(arguments[0], Type.TENSOR)
        if self.labels or self.input_relations:
            labels_by_row = [self._get_labels(call_site, arguments[-1])] * len(images)
        else:
            texts = dictionary.to_constants(arguments[1], Type.STRING)
            labels_by_row = [self._get_labels(call_site, text) for text in texts]
        results = self._score_labels(call_site, images, labels_by_row)
        rows = [row for row, answer in enumerate(results.answers) if answer is not None]
        for row in rows if self.client.debug else ():
            pairs = zip(labels_by_row[row], results.answers[row], strict=True)
            text = ", ".join(f"{self._format_label(label)!r} {probability:.4f}" for label, probability in pairs)
            self.client.print_answer(call_site, [images[row]], text)
        codes = {labels: dictionary.intern_objects(labels) for labels in dict.fromkeys(labels_by_row)}
        return Answers(
            np.array(rows, dtype=np.int64).repeat([len(labels_by_row[row]) for row in rows]),
            [np.concatenate([np.empty(0, dtype=np.int64), *(codes[labels_by_row[row]] for row in rows)])],
            np.concatenate([np.empty(0), *(results.answers[row] for row in rows)]),
            exclusive=True,
            identities=results.keys,
            failures=results.failures,
        )

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        labels = self._get_labels(call_site, tables[0] if tables else constants[-1])
        texts = ", ".join(repr(self._format_label(label)) for label in labels)
        name = model if isinstance(model := self.select_model(call_site), str) else model.name
        return f"{name} compared {describe_values(constants[:1])} with {texts}"

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        if self.labels or tables:
            return [(self._get_labels(call_site, tables and tables[0]),)] * len(rows)
        return [(self._get_labels(call_site, labels),) for _, labels in rows]

    def select_model(self, call_site: CallSite) -> str | ValueBackend:
        """A name is returned as written, since it is part of the cache key. `get_clip_backend` resolves it."""
        return self.client.find_user_model(call_site) or str(self.client.default_model)

    def embed_images(self, call_site: CallSite, backend: Backend, images: Sequence[Tensor | None]) -> GatewayResults:
        return self.client.call_model(
            call_site, backend, ClipImageTask(), images, lambda index: describe_values([images[index]]), bytes
        )

    def embed_labels(self, call_site: CallSite, backend: Backend, labels: Sequence[str]) -> GatewayResults:
        texts = list(map(self._format_label, labels))
        return self.client.call_model(
            call_site, backend, ClipTextTask(), texts, lambda index: f"the label {texts[index][:80]!r}", bytes
        )

    def _get_labels(self, call_site: CallSite, source: Any) -> Labels:
        """`source` is the input relation or a value of the label column. Sorting makes events independent of order."""
        labels: Sequence[str] = self.labels
        if self.input_relations:
            if not all(len(row) == 1 and isinstance(row[0], str) for row in source):
                [relation] = self.input_relations
                raise DataError(f"{call_site.span}: the labels in `{relation}` must be one `String` column")
            labels = [label for (label,) in source]
        elif not labels:
            labels = [label for fragment in source.split(";") if (label := fragment.strip())]
        return tuple(sorted(set(labels)))

    def _format_label(self, label: str) -> str:
        return self.prompt.replace(LABEL_PLACEHOLDER, label)

    def _score_labels(self, call_site: CallSite, images: list[Tensor], labels_by_row: list[Labels]) -> GatewayResults:
        """Return the label probabilities of each image, with keys that identify its events."""
        if not any(labels_by_row):
            return GatewayResults([None] * len(images), [b""] * len(images), [])
        if isinstance(model := self.select_model(call_site), str):
            return self._compare_embeddings(call_site, get_clip_backend(call_site, model), images, labels_by_row)
        inputs = [(image, labels) if labels else None for image, labels in zip(images, labels_by_row, strict=True)]
        return self.client.call_model(
            call_site, model, ("labels", self.prompt), inputs, lambda row: describe_values([images[row]]), list[float]
        )

    def _compare_embeddings(
        self, call_site: CallSite, backend: Backend, images: list[Tensor], labels_by_row: list[Labels]
    ) -> GatewayResults:
        head = read_head(call_site, self.adapter, backend.name) if self.adapter else None
        rows_by_labels: dict[Labels, list[int]] = {}
        for row, labels in enumerate(labels_by_row):
            rows_by_labels.setdefault(labels, []).append(row)
        index_by_label = {label: index for index, label in enumerate(sorted(set().union(*rows_by_labels)))}
        # The images come first, because they are decoded while the model loads.
        labelled_images = [image if labels else None for image, labels in zip(images, labels_by_row, strict=True)]
        image_results = self.embed_images(call_site, backend, labelled_images)
        text_results = self.embed_labels(call_site, backend, list(index_by_label))
        failures, text_errors = dict(image_results.failures), dict(text_results.failures)
        answers: list[Any] = [None] * len(images)
        keys: list[Any] = [None] * len(images)
        for labels, rows in rows_by_labels.items():
            indices = [index_by_label[label] for label in labels]
            if label_error := next(filter(None, map(text_errors.get, indices)), None):
                failures = dict.fromkeys(rows, label_error) | failures
            if not (labels and all(text_results.answers[index] for index in indices)):
                continue
            weights, biases = (
                head.select_labels(call_site, labels) if head else (unpack_embeddings(text_results, indices), 0)
            )
            text_key = b"".join(text_results.keys[index] for index in indices) + (head.digest if head else b"")
            for chunk in batched((row for row in rows if image_results.answers[row]), _ROWS_PER_MATMUL, strict=False):
                embeddings = unpack_embeddings(image_results, chunk)
                if head and weights.shape[1] != embeddings.shape[1]:
                    raise DataError(f"{call_site.span}: the weights of the `adapter` do not fit {backend.name}")
                logits = embeddings @ weights.T + biases
                masses = np.exp(logits - logits.max(axis=1, keepdims=True))
                for row, probabilities in zip(chunk, masses / masses.sum(axis=1, keepdims=True), strict=True):
                    answers[row], keys[row] = probabilities, (image_results.keys[row], text_key)
        return GatewayResults(answers, keys, sorted(failures.items()))


def unpack_embeddings(results: GatewayResults, indices: Sequence[int]) -> np.ndarray:
    """Return the embeddings at `indices` as the rows of a float64 matrix."""
    joined = b"".join([results.answers[index] for index in indices])
    return np.frombuffer(joined, dtype="<f4").reshape(len(indices), -1).astype(np.float64)
