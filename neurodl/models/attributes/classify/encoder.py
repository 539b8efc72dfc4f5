"""Converts rows of bound values to the blocks of a classifier. Texts and images are embedded through the gateway."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from msgspec import Struct, structs

from neurodl.errors import ModelError
from neurodl.foreign.attribute import Column, Rejected
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import GatewayResults
from neurodl.models.attributes.clip.backend import is_clip_model
from neurodl.models.attributes.embed import DEFAULT_MODEL, EmbeddingPredictor
from neurodl.models.attributes.embed.tasks import ImageEmbeddingTask, TextEmbeddingTask
from neurodl.models.inference.classification import Block
from neurodl.models.inference.task import pack_embeddings
from neurodl.models.predictors.client import ModelClient, ValueBackend
from neurodl.models.predictors.known_answers import Row
from neurodl.values.types import TEXTS, Type

_TEXT_MODELS = (DEFAULT_MODEL, "sentence-transformers/all-mpnet-base-v2")
_IMAGE_MODEL = "clip"
# Up to 128 approximate tokens, each four ASCII letters or another character, and then the rest of the last word.
_CHUNK_PATTERN = r"(?:(?:[A-Za-z]{1,4}|\S)\s*){1,128}+(?:(?<=[A-Za-z])[A-Za-z]{1,20})?"
EMBEDDED_TYPES = (*TEXTS, Type.TENSOR)


def check_input_columns(columns: Sequence[Column], *, has_examples: bool) -> None:
    """Raise `Rejected` unless a classifier can use each of the bound `columns`."""
    if not any(column.bound for column in columns):
        raise Rejected("a classifier needs a bound column")
    for column in columns:
        if column.bound and column.type in (Type.DURATION, Type.ENTITY):
            raise Rejected(f"a classifier cannot use the {column.type} `{column.name}`", "convert it to a number")
        if column.bound and column.type not in EMBEDDED_TYPES and not has_examples:
            raise Rejected(f"a classifier needs `examples` to use the {column.type} `{column.name}`")


class EncodedRows(Struct):
    # The rows that have all their embeddings. The others failed, or are not cached in a dry run.
    indices: np.ndarray
    # The embeddings, and then the values of each column but the images. Each has an entry for each of `indices`.
    blocks: list[Block]
    failures: list[tuple[int, str]]


class _DefaultModelClient(ModelClient, frozen=True):
    def find_user_model(self, call_site: CallSite) -> None:
        return None


class InputEncoder(Struct, frozen=True):
    """The model of `client` embeds the texts. It embeds the images too if there are no texts, or if it is a CLIP."""

    client: ModelClient
    # The bound columns.
    columns: tuple[Column, ...]
    # Whether the default text model is joined by a second, larger one.
    uses_ensemble: bool = False

    @property
    def has_texts(self) -> bool:
        return any(column.type in TEXTS for column in self.columns)

    def select_embedders(self, call_site: CallSite) -> list[tuple[int, ModelClient]]:
        """Return the column index and the model of each block of embeddings."""
        model = self.client.find_user_model(call_site) or self.client.declared_model or self.client.default_model
        client = structs.replace(self.client, debug=False)
        text_clients = image_clients = [client]
        if not model:
            text_clients = [_build_default_client(client, name) for name in _TEXT_MODELS[: 1 + self.uses_ensemble]]
        if not model or (self.has_texts and isinstance(model, str) and not is_clip_model(model)):
            image_clients = [_build_default_client(client, _IMAGE_MODEL)]
        return [
            (index, column_client)
            for index, column in enumerate(self.columns)
            if column.type in EMBEDDED_TYPES
            for column_client in (text_clients if column.type in TEXTS else image_clients)
        ]

    def encode_examples(self, call_site: CallSite, rows: Sequence[Row]) -> list[Block] | None:
        """A failure stops the run even under `on_error`. Return None in a dry run that lacks an embedding."""
        encoded = structs.replace(self, client=structs.replace(self.client, on_error=None)).encode_rows(call_site, rows)
        return encoded.blocks if len(encoded.indices) == len(rows) else None

    def encode_rows(self, call_site: CallSite, rows: Sequence[Row]) -> EncodedRows:
        all_results = [
            embed_values(call_site, client, [row[index] for row in rows], self.columns[index].type)
            for index, client in self.select_embedders(call_site)
        ]
        failures = sorted({row: reason for results in all_results for row, reason in results.failures}.items())
        indices = [row for row in range(len(rows)) if all(results.answers[row] for results in all_results)]
        if not indices:
            return EncodedRows(np.empty(0, dtype=np.int64), [], failures)
        blocks: list[Block] = [
            unpack_vectors(call_site, [results.answers[row] for row in indices]) for results in all_results
        ]
        for index, column in enumerate(self.columns):
            values = [rows[row][index] for row in indices]
            if column.members:
                blocks.append(np.equal.outer(values, [value for _, value in column.members]).astype(np.float32))
            elif column.type is not Type.TENSOR:
                blocks.append(values if column.type in TEXTS else np.array(values, dtype=np.float64))
        return EncodedRows(np.array(indices), blocks, failures)


def _build_default_client(client: ModelClient, model: str) -> ModelClient:
    return structs.replace(_DefaultModelClient(**structs.asdict(client)), declared_model=None, default_model=model)


def embed_values(call_site: CallSite, client: ModelClient, values: Sequence[Any], type_: Type) -> GatewayResults:
    """Embed texts or images as `@embed` does, which shares their cached answers. A long text is embedded in chunks."""
    task = ImageEmbeddingTask() if type_ is Type.TENSOR else TextEmbeddingTask()
    predictor = EmbeddingPredictor(client=client, cost=task.cost, task=task)
    if type_ is Type.TENSOR or isinstance(client.find_user_model(call_site), ValueBackend):
        return predictor.answer_rows(call_site, list(zip(values)))
    chunks_by_row = [chunks if len(chunks := re.findall(_CHUNK_PATTERN, text)) > 1 else [text] for text in values]
    results = predictor.answer_rows(call_site, [(chunk,) for chunks in chunks_by_row for chunk in chunks])
    chunk_answers, rows = iter(results.answers), np.arange(len(values)).repeat(list(map(len, chunks_by_row)))

    def average_chunks(chunks: list[str]) -> bytes | None:
        answers = list(islice(chunk_answers, len(chunks)))
        if len(answers) == 1 or not all(answers):
            return answers[0] if all(answers) else None
        return pack_embeddings([np.average(unpack_vectors(call_site, answers), axis=0, weights=[*map(len, chunks)])])[0]

    failures = [(int(rows[index]), reason) for index, reason in results.failures]
    return GatewayResults(list(map(average_chunks, chunks_by_row)), [], failures)


def unpack_vectors(call_site: CallSite, answers: Sequence[bytes]) -> np.ndarray:
    if len(set(map(len, answers))) > 1:
        raise ModelError(f"{call_site.span}: the encoder returned embeddings of different lengths")
    return np.frombuffer(b"".join(answers), "<f4").reshape(len(answers), -1)
