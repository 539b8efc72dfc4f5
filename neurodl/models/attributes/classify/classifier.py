"""The classifier and the nearest-neighbour index over the examples of one predicate, for one execution."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs

from neurodl.foreign.attribute import Column
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend, Reply
from neurodl.models.attributes.classify.encoder import (
    EMBEDDED_TYPES,
    EncodedRows,
    InputEncoder,
    embed_values,
    unpack_vectors,
)
from neurodl.models.inference.classification import ClassifierFit, Featurizer, KernelClassifier, fit_classifier
from neurodl.models.inference.classification.features import find_nearest_rows, normalize_vectors
from neurodl.models.inference.classification.kernel_ridge import FIT_VERSION, compute_log_softmax
from neurodl.models.predictors.client import ModelClient, ValueBackend, get_shared_backend
from neurodl.models.predictors.known_answers import Choices, KnownAnswer, Row, check_choice, get_output_columns
from neurodl.models.prompts.prompt_spec import MAX_CHOICES
from neurodl.models.prompts.templates import format_column
from neurodl.values.types import TEXTS, Type

# Without examples: the templates of a label's name, and the factor from a cosine to a logit in the encoders' training.
_TEXT_PROMPTING = (("{}", "{}?", "Can you tell me about {}?"), 20)
_IMAGE_PROMPTING = (("a photo of a {}",), 100)
# Without examples, "none of these" competes with the labels as if it had this cosine.
_NONE_COSINE = 0.2
_ROWS_PER_SEARCH = 512


def memoize_by_tables[Value](
    call_site: CallSite, key: Hashable, tables: Sequence[Any], create_value: Callable[[], Value]
) -> Value:
    """Call `create_value` once per execution and `key`, unless `tables` change between the predicate's batches."""
    entry: list[Any] = get_shared_backend(call_site, (memoize_by_tables, key), list)
    if not entry or entry[0] != tables:
        entry[:] = tables, create_value()
    return entry[1]


class LabelSet(Struct, frozen=True):
    """The validated labels and examples of a classifier, sorted so that their original order has no effect."""

    column: Column
    values: list[Any]
    examples: list[KnownAnswer]
    choices: Choices

    @classmethod
    def build_labels(cls, columns: Sequence[Column], examples: Sequence[KnownAnswer], choices: Choices) -> LabelSet:
        """Raise `ValueError` unless `examples` and `choices` suffice for a classifier over `columns`."""
        [column] = get_output_columns(columns)
        example_labels = {label for _, (label,) in examples}
        if len(example_labels) == 1:
            raise ValueError(
                f"expected examples of at least two labels, but all have the label {min(example_labels)!r}"
            )
        shared_choices = set(choices.shared)
        for inputs, (label,) in examples:
            check_choice(inputs, label, shared_choices)
        values = example_labels | (choices.get_all_values() or {value for _, value in column.members})
        if len(values) > MAX_CHOICES:
            raise ValueError(f"there are {len(values):,} labels, and the limit is {MAX_CHOICES:,}")
        for other in columns if values and not examples else ():
            if other.bound and other.type not in EMBEDDED_TYPES:
                raise ValueError(f"there are no examples, which the {other.type} `{other.name}` needs")
        return cls(column, sorted(values), sorted(set(examples)), choices)

    @property
    def names(self) -> list[str]:
        """Each label as words: `card_arrival` and `CardArrival` become "card arrival" and "Card Arrival"."""
        return [re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", text) for text in format_column(self.values, self.column)]


class Classifier:
    """Fits on first use. Without examples, it compares an input's embeddings with those of the label names."""

    def __init__(self, call_site: CallSite, encoder: InputEncoder, labels: LabelSet, is_optional: bool) -> None:
        self._call_site, self._is_optional = call_site, is_optional
        self.encoder, self.labels = encoder, labels
        # A fake encoder receives only texts that the program contains.
        self._is_fake = isinstance(encoder.client.find_user_model(call_site), ValueBackend)
        self.index_by_label = {label: index for index, label in enumerate(labels.values)}

    def predict_rows(self, rows: Sequence[Row]) -> tuple[EncodedRows, np.ndarray]:
        """Return the encoded `rows`, and a matrix of label probabilities for the rows that have an answer."""
        predict_probabilities = self._fitted_function if self.labels.examples else self._zero_shot_function
        encoded = self.encoder.encode_rows(self._call_site, rows)
        if not (predict_probabilities and len(encoded.indices)):
            return EncodedRows(encoded.indices[:0], [], encoded.failures), np.empty((0, len(self.index_by_label)))
        probabilities, none_probabilities = predict_probabilities(encoded)
        if self.labels.choices.by_input:
            mask = np.zeros(probabilities.shape, dtype=bool)
            for row_mask, index in zip(mask, encoded.indices, strict=True):
                row_mask[list(map(self.index_by_label.get, self.labels.choices.get_values(rows[index])))] = True
            probabilities *= mask
            probabilities /= probabilities.sum(axis=1, keepdims=True)
        return encoded, probabilities * (1 - none_probabilities[:, None]) if self._is_optional else probabilities

    @cached_property
    def _zero_shot_function(self) -> Callable[[EncodedRows], tuple[np.ndarray, np.ndarray]] | None:
        embedders = self.encoder.select_embedders(self._call_site)
        weights = [self._embed_labels(client, self.encoder.columns[index].type) for index, client in embedders]

        def predict_probabilities(encoded: EncodedRows) -> tuple[np.ndarray, np.ndarray]:
            logits: Any = sum(
                scale * (normalize_vectors(block) @ vectors.T - _NONE_COSINE) / len(weights)
                for (vectors, scale), block in zip(filter(None, weights), encoded.blocks, strict=False)
            )
            return np.exp(compute_log_softmax(logits)), 1 / (1 + np.exp(logits).sum(axis=1))

        return predict_probabilities if all(weights) else None

    def _embed_labels(self, client: ModelClient, input_type: Type) -> tuple[np.ndarray, float] | None:
        """Return the mean embedding of each label's templates, and the logit scale. A dry run may return None."""
        templates, scale = _IMAGE_PROMPTING if input_type is Type.TENSOR else _TEXT_PROMPTING
        texts = [
            template.format(name) for name in self.labels.names for template in (["{}"] if self._is_fake else templates)
        ]
        answers = embed_values(self._call_site, structs.replace(client, on_error=None), texts, Type.STRING).answers
        if not all(answers):
            return None
        vectors = normalize_vectors(unpack_vectors(self._call_site, answers))
        return normalize_vectors(vectors.reshape(len(self.index_by_label), -1, vectors.shape[1]).sum(axis=1)), scale

    @cached_property
    def _fitted_function(self) -> Callable[[EncodedRows], tuple[np.ndarray, np.ndarray]] | None:
        call_site, encoder, labels = self._call_site, self.encoder, self.labels
        self._warn_of_rare_labels()
        # The name of a label is one more example of it, if it can be an input.
        has_names = labels.column.type in TEXTS or labels.column.members
        names = (
            labels.names if has_names and len(encoder.columns) == 1 and encoder.has_texts and not self._is_fake else []
        )
        targets = [*range(len(names)), *(self.index_by_label[label] for _, (label,) in labels.examples)]
        blocks = encoder.encode_examples(call_site, [*zip(names), *(inputs for inputs, _ in labels.examples)])
        if blocks is None:
            return None
        featurizer, features = Featurizer.fit_transform(blocks)

        def check_limits(byte_count: int) -> None:
            call_site.run.check_limits(f"fitting `{encoder.client.name}`")
            call_site.run.check_allocation(byte_count)

        def compute_fit() -> ClassifierFit:
            return fit_classifier(
                features,
                featurizer.block_sizes,
                np.array(targets),
                len(labels.values),
                synthetic_count=len(names),
                check_limits=check_limits,
            )

        digests = [hashlib.blake2b(b if isinstance(b, np.ndarray) else msgspec.json.encode(b)).digest() for b in blocks]
        [fit] = encoder.client.call_model(
            call_site,
            FitBackend(compute_fit),
            ("fit", FIT_VERSION),
            [(digests, targets, len(labels.values), len(names))],
            lambda index: f"the fit to {len(labels.examples):,} examples",
            ClassifierFit,
        ).answers
        if fit is None:
            return None
        classifier = KernelClassifier(fit, features)
        return lambda encoded: classifier.predict_probabilities(featurizer.transform_blocks(encoded.blocks))

    def _warn_of_rare_labels(self) -> None:
        counts = Counter(label for _, (label,) in self.labels.examples)
        if rare_labels := [label for label in self.labels.values if counts[label] < 2]:
            [name] = format_column(rare_labels[:1], self.labels.column)
            self._call_site.run.progress.warn_once(
                f"{self._call_site.span}: warning: `{self.encoder.client.name}` has fewer than 2 examples for "
                f"{len(rare_labels):,} of its {len(self.labels.values):,} labels, such as {name!r}, so their "
                "probabilities cannot be calibrated"
            )


class FitBackend(Backend):
    """Presents a fit as one model call, so that the answer cache stores it."""

    name = "classifier"

    def __init__(self, compute_fit: Callable[[], Any]) -> None:
        self._compute_fit = compute_fit

    def answer(self, task: Any, inputs: Sequence[Any]) -> list[Reply]:
        return [Reply(self._compute_fit())]


class ExampleIndex:
    """Finds the `inputs`, the bound values of examples, that are nearest to a row."""

    def __init__(self, call_site: CallSite, encoder: InputEncoder, inputs: Sequence[Row]) -> None:
        blocks = encoder.encode_examples(call_site, inputs)
        self._fitted = Featurizer.fit_transform(blocks) if blocks else None

    def find_nearest(
        self, encoded: EncodedRows, k: int, candidates: Sequence[Sequence[int]] = ()
    ) -> dict[int, list[int]]:
        """Map each of `encoded.indices` to its `k` nearest examples, among `candidates[index]` if there are any."""
        if not (self._fitted and len(encoded.indices)):
            return {}
        featurizer, features = self._fitted
        queries = featurizer.transform_blocks(encoded.blocks)
        neighbours: dict[int, list[int]] = {}
        for start in range(0, len(queries), _ROWS_PER_SEARCH):
            chunk = slice(start, start + _ROWS_PER_SEARCH)
            indices = encoded.indices[chunk].tolist()
            mask = np.ones((len(indices), len(features)), dtype=bool)
            for row_mask, index in zip(mask, indices, strict=True):
                if candidates and len(candidates[index]) < len(features):
                    row_mask[:] = False
                    row_mask[candidates[index]] = True
            nearest_rows = (rows.tolist() for rows in find_nearest_rows(queries[chunk], features, k, mask))
            neighbours.update(zip(indices, nearest_rows, strict=True))
        return neighbours
