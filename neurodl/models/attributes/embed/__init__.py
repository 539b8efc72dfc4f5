"""`@embed`, `@roberta_encoder`, `@gpt_encoder` and `@gemini_encoder`: functions from a text or image to a vector."""

import os
from typing import Any

from msgspec import structs

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.function import Function
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend
from neurodl.models.attributes.clip import backend as clip
from neurodl.models.attributes.clip.tasks import ClipImageTask, ClipTextTask
from neurodl.models.attributes.declarations import build_client, check_function_header, parse_model_options
from neurodl.models.attributes.embed.tasks import EmbeddingTask, ImageEmbeddingTask, TextEmbeddingTask
from neurodl.models.inference.task import ModelTask
from neurodl.models.predictors.client import PROVIDER_PREFIXES
from neurodl.models.predictors.task_predictor import TaskPredictor
from neurodl.values.types import Type

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(declaration: Declaration) -> list[Function]:
    if check_function_header(declaration, Type.STRING, Type.TENSOR).columns[0].type is Type.TENSOR:
        return _declare_embedder(declaration, ImageEmbeddingTask(), parse_model_options(declaration), "clip")
    return _declare_embedder(declaration, TextEmbeddingTask(), parse_model_options(declaration), DEFAULT_MODEL)


def gpt_encoder(declaration: Declaration) -> list[Function]:
    return _declare_remote_embedder(declaration, "openai", "text-embedding-ada-002")


def gemini_encoder(declaration: Declaration) -> list[Function]:
    return _declare_remote_embedder(declaration, "gemini", "gemini-embedding-001")


def roberta_encoder(declaration: Declaration) -> list[Function]:
    check_function_header(declaration, Type.STRING)
    options = parse_model_options(declaration)
    # The Hub has moved these repositories into their publisher's namespace.
    if options.get("model") in ("roberta-base", "roberta-large"):
        options["model"] = f"FacebookAI/{options['model']}"
    return _declare_embedder(declaration, TextEmbeddingTask(last_token=True), options, "FacebookAI/roberta-base")


def _declare_remote_embedder(declaration: Declaration, provider: str, default_model: str) -> list[Function]:
    """A `model` option that has no provider prefix, and is no repository or directory, names a model of `provider`."""
    check_function_header(declaration, Type.STRING)
    options = parse_model_options(declaration)
    unprefixed_model = None
    if (model := options.get("model")) and not model.startswith(PROVIDER_PREFIXES):
        local_path = os.path.join(os.path.dirname(declaration.span.source.name), model)
        if not ("/" in model.removeprefix("models/") or os.path.isdir(local_path)):
            options["model"], unprefixed_model = f"{provider}:{model}", model
    return _declare_embedder(declaration, TextEmbeddingTask(), options, f"{provider}:{default_model}", unprefixed_model)


def _declare_embedder(
    declaration: Declaration,
    task: EmbeddingTask,
    options: dict[str, Any],
    default_model: str,
    unprefixed_model: str | None = None,
) -> list[Function]:
    client = structs.replace(build_client(declaration, options, default_model), unprefixed_model=unprefixed_model)
    predictor = EmbeddingPredictor(client=client, cost=task.cost, task=task)
    return [predictor.build_function(declaration.headers[0], task.to_tensor)]


class EmbeddingPredictor(TaskPredictor, frozen=True):
    """It also supports remote models for texts, and CLIP models, whose cached embeddings it shares with `@clip`."""

    def create_backend(self, call_site: CallSite, model: str) -> tuple[Backend, ModelTask]:
        is_text, is_remote = isinstance(self.task, TextEmbeddingTask), model.startswith(PROVIDER_PREFIXES)
        if is_remote and is_text:
            from neurodl.models.providers.embeddings import EmbeddingBackend

            return EmbeddingBackend(model, call_site.run), TextEmbeddingTask()
        if not is_remote and clip.is_clip_model(model):
            backend = clip.get_clip_backend(call_site, clip.DEFAULT_MODEL if model == "clip" else model)
            return backend, ClipTextTask() if is_text else ClipImageTask()
        return super().create_backend(call_site, model)
