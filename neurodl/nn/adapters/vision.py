"""A trainable linear classification head (linear probe) for a `@clip` predicate."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes.clip.backend import get_clip_backend
from neurodl.models.attributes.clip.classifier import ClipPredictor, unpack_embeddings
from neurodl.models.attributes.clip.linear_head import HEAD_FILE_NAME, HeadWeights, read_head
from neurodl.nn.adapters.learner import Learner
from neurodl.nn.lru_cache import LruCache
from neurodl.nn.slots import ModelQuery, SlotTable
from neurodl.runtime.execution import Execution
from neurodl.values.types import Type


class LinearHead(Learner):
    """A weight vector and a bias per label, initialized to reproduce the predicate's zero-shot scores.

    The encoders are frozen, so their embeddings come from the cache, as in `Program.run`.
    """

    def attach_predicate(self, call_site: CallSite, owner: Any) -> None:
        classifier = getattr(owner, "base", None)
        if not isinstance(classifier, ClipPredictor) or not classifier.labels:
            raise self.create_error("it must be a `@clip` with a list of labels")
        if not owner.is_uncertain or owner.min_probability:
            raise self.create_error("`decide` and `score_threshold` are not allowed during training")
        if not isinstance(model := classifier.select_model(call_site), str):
            raise self.create_error("its model must provide embeddings")
        self._classifier = replace(classifier, client=replace(classifier.client, on_error=None))
        self._call_context = call_site.run.options, call_site.types, call_site.span
        backend, self.labels = get_clip_backend(call_site, model), list(dict.fromkeys(classifier.labels))
        self._model_name, self._backend_name = model, backend.name
        if classifier.adapter:
            head = read_head(call_site, classifier.adapter, backend.name)
            weights, biases = head.select_labels(call_site, self.labels)
        else:
            texts = self._classifier.embed_labels(call_site, backend, self.labels)
            weights, biases = unpack_embeddings(texts, range(len(self.labels))), np.zeros(len(self.labels))
        self.weight, self.bias = (torch.nn.Parameter(torch.tensor(array).float()) for array in (weights, biases))
        self._embeddings: LruCache[np.ndarray] = LruCache()

    def list_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        dictionary, label_count = call_site.run.dictionary, len(self.labels)
        images = dictionary.to_constants(arguments[0], Type.TENSOR)
        queries = [ModelQuery(self.score_inputs, image) for image in images]
        weights = call_site.run.service(SlotTable).add_slots(queries, len(images) * label_count)
        labels = np.tile(dictionary.intern_objects(self.labels), len(images))
        return Answers(np.arange(len(images)).repeat(label_count), [labels], weights, exclusive=True)

    def score_inputs(self, inputs: list) -> Sequence[Tensor]:
        embedding_by_image = {image: self._embeddings.get(image.digest) for image in inputs}
        if misses := [image for image, embedding in embedding_by_image.items() if embedding is None]:
            options, types, span = self._call_context
            with Execution(options) as execution:
                call_site = CallSite(execution, types, span)
                backend = get_clip_backend(call_site, self._model_name)
                results = self._classifier.embed_images(call_site, backend, misses)
            for image, embedding in zip(misses, unpack_embeddings(results, range(len(misses))), strict=True):
                self._embeddings.put_entry(image.digest, embedding)
                embedding_by_image[image] = embedding
        embeddings = self.weight.new_tensor(np.array([embedding_by_image[image] for image in inputs]))
        return torch.nn.functional.linear(embeddings, self.weight, self.bias).log_softmax(1).unbind()

    def save(self, directory: str | os.PathLike[str]) -> None:
        head = HeadWeights(self._backend_name, self.labels, self.weight.tolist(), self.bias.tolist())
        Path(directory).mkdir(parents=True, exist_ok=True)
        Path(directory, HEAD_FILE_NAME).write_bytes(msgspec.json.encode(head))
