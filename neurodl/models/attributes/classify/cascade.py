"""Builds the cascade of a `@gpt` predicate. Its default proxy is a classifier, fitted to the answers of the run."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import combinations
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from neurodl.foreign.attribute import Declaration, Rejected
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes.classify.classifier import FitBackend
from neurodl.models.attributes.classify.encoder import InputEncoder, check_input_columns
from neurodl.models.attributes.prompt_declarations import build_language_client
from neurodl.models.inference.classification import Block, Featurizer, KernelClassifier, fit_classifier
from neurodl.models.inference.classification.features import normalize_vectors
from neurodl.models.inference.classification.kernel_ridge import FIT_VERSION
from neurodl.models.predictors.cascade import CascadePredictor, ModelProxy, Population, Proxy, check_dry_run
from neurodl.models.predictors.client import ModelClient
from neurodl.models.predictors.predictor import Predictor
from neurodl.models.predictors.prompt_predictor import PromptPredictor
from neurodl.statistics.cascade import FAILED, Guarantee, ProxyFunction
from neurodl.values.types import Type

_PREDICTION_DTYPE = np.dtype([("label", "<i4"), ("margin", "<f4")])
_ROWS_PER_CHUNK = 4096


def build_cascade_wrapper(
    declaration: Declaration, predictor: PromptPredictor, encoder_client: ModelClient, options: Mapping[str, Any]
) -> Callable[[Predictor], Predictor]:
    """Validate the options of a cascade over `predictor`, and return the function that wraps its decided form."""
    fields = {name: options[name] for name in Guarantee.__struct_fields__ if name in options}
    spec, name = predictor.spec, predictor.client.name
    if not (minimums := [option for option in fields if option != "confidence"]):
        option = "confidence" if fields else "proxy_model"
        raise Rejected(f"`{option}` needs `min_accuracy`, `min_recall` or `min_precision`")
    if not options.get("decide"):
        raise Rejected(f"`{minimums[0]}` needs `decide = true`", "a proxy replaces answers, not their probabilities")
    if minimums[-1] != "min_accuracy" and [column.type for column in spec.outputs] not in ([], [Type.BOOL]):
        hint = "use `min_accuracy`"
        raise Rejected(
            f"`{minimums[-1]}` needs a yes/no predicate, but `{name}` has a free column of another type", hint
        )
    if not spec.template.inputs:
        raise Rejected(f"`{minimums[0]}` needs a bound column")
    if "proxy_model" not in options:
        check_input_columns(spec.columns, has_examples=True)
    # Under `on_error`, a failure of the proxy does not stop the run. The named model then answers that input.
    proxy_options = {**options, "model": options.get("proxy_model"), "on_error": name}
    client = structs.replace(build_language_client(declaration, f"{name}.proxy", proxy_options), global_model_types=())
    encoder = InputEncoder(structs.replace(encoder_client, on_error=name, is_auxiliary=True), spec.template.inputs)

    def select_proxy(call_site: CallSite) -> Proxy:
        if model := client.find_user_model(call_site) or client.declared_model:
            description = f"The proxy model {model if isinstance(model, str) else model.name}"
            return ModelProxy(description, False, structs.replace(predictor, client=client, adapter=None), spec.columns)
        fit_client = ModelClient(name=f"{name}.classifier", is_auxiliary=True)
        return ClassifierProxy("A proxy classifier, fitted to the answers of this run,", True, encoder, fit_client)

    return partial(
        CascadePredictor.wrap_predictor,
        needs_all_inputs=True,
        guarantee=Guarantee(**fields),
        select_proxy=select_proxy,
        columns=spec.columns,
    )


class ClassifierProxy(Proxy, frozen=True):
    """The answer cache stores the predictions of each fit, so a warm run neither featurizes nor fits."""

    encoder: InputEncoder
    # The client through which the cache stores predictions.
    client: ModelClient

    def create_function(self, population: Population) -> ProxyFunction:
        call_site, client = population.call_site, self.client
        encoded = self.encoder.encode_rows(call_site, population.rows)
        check_dry_run(call_site, self.encoder.client.name)
        digests = [
            hashlib.blake2b(block if isinstance(block, np.ndarray) else msgspec.json.encode(block)).digest()
            for block in encoded.blocks
        ]
        get_features = cache(
            lambda: Featurizer.fit_transform([*encoded.blocks, *_compute_similarities(encoded.blocks)])
        )

        def check_limits(byte_count: int) -> None:
            call_site.run.check_limits(f"fitting `{client.name}`")
            call_site.run.check_allocation(byte_count)

        def compute_predictions(indices: np.ndarray, labels: np.ndarray) -> bytes:
            (featurizer, features), (classes, targets) = get_features(), np.unique(labels, return_inverse=True)
            fit = fit_classifier(
                features[indices], featurizer.block_sizes, targets, len(classes), check_limits=check_limits
            )
            classifier, predictions = (
                KernelClassifier(fit, features[indices]),
                np.empty(len(features), _PREDICTION_DTYPE),
            )
            for start in range(0, len(features), _ROWS_PER_CHUNK):
                check_limits(0)
                chunk = slice(start, start + _ROWS_PER_CHUNK)
                probabilities, _ = classifier.predict_probabilities(features[chunk])
                predictions["label"][chunk] = classes[probabilities.argmax(axis=1)]
                predictions["margin"][chunk] = np.ptp(np.partition(probabilities, -2, axis=1)[:, -2:], axis=1)
            return predictions.tobytes()

        def predict_labels(model_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            labels, margins = np.full(len(model_labels), FAILED), np.zeros(len(model_labels))
            indices = np.flatnonzero(model_labels[encoded.indices] >= 0)
            training_labels = model_labels[encoded.indices[indices]]
            if len(np.unique(training_labels)) < 2:
                # Laplace's rule of succession gives the margin of the only label.
                labels[encoded.indices] = training_labels[0] if len(indices) else FAILED
                return labels, margins + len(indices) / (len(indices) + 2)
            [answer] = client.call_model(
                call_site,
                FitBackend(lambda: compute_predictions(indices, training_labels)),
                ("predict", FIT_VERSION),
                [(digests, indices.tolist(), training_labels.tolist())],
                lambda index: f"the fit to {len(indices):,} answers",
                bytes,
            ).answers
            check_dry_run(call_site, client.name)
            predictions = np.frombuffer(answer, _PREDICTION_DTYPE)
            labels[encoded.indices], margins[encoded.indices] = predictions["label"], predictions["margin"]
            return labels, margins

        return predict_labels


def _compute_similarities(blocks: Sequence[Block]) -> list[np.ndarray]:
    """Return the cosines between the columns of each row. The answer for a pair of texts depends mostly on them."""
    from neurodl.lexical import TfidfVectorizer

    cosines = []
    for left, right in combinations((block for block in blocks if not isinstance(block, np.ndarray)), 2):
        _, vectors = TfidfVectorizer.fit_transform([*left, *right])
        cosines.append((vectors[: len(left)] * vectors[len(left) :]).sum(axis=1))
    for first, second in combinations((block for block in blocks if isinstance(block, np.ndarray)), 2):
        if first.ndim == 2 and first.shape == second.shape:
            cosines.append(np.vecdot(normalize_vectors(first), normalize_vectors(second)))
    return cosines
