"""LoRA and soft-prompt adapters for a `@gpt` predicate with closed columns, with the prompts of `Program.run`."""

import math
import os
import re
from collections.abc import Sequence
from itertools import compress, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from neurodl.errors import DataError, ModelError, UsageError
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import RowFault
from neurodl.models import hub
from neurodl.models.inference.precision.selection import Target, select_float_precision
from neurodl.models.predictors.prompt_predictor import PromptPredictor
from neurodl.models.prompts.language_task import LanguageTask, PromptRequest
from neurodl.models.prompts.prompt_format import format_value
from neurodl.models.prompts.reply_parsing import UNKNOWN
from neurodl.nn.adapters.learner import Learner
from neurodl.nn.slots import ModelQuery, SlotTable
from neurodl.runtime.reporting.log_suppression import suppress_library_logs

if TYPE_CHECKING:
    from neurodl.models.inference.language.choice_scoring import TokenTrie
    from neurodl.models.inference.language.engine.queries import RowCoroutine

type _ModelInput = tuple[LanguageTask, PromptRequest]


class _LanguageAdapter(Learner):
    def attach_predicate(self, call_site: CallSite, owner: Any) -> None:
        from neurodl.models.inference.language.model import LanguageModel

        predictor: Any = getattr(owner, "base", None)
        spec = predictor.spec if isinstance(predictor, PromptPredictor) else None
        if spec is None or not spec.is_closed or spec.base_task.kind != "fill":
            raise self.create_error("it must be a `@gpt` whose free columns are bools or enums, or have `choices`")
        options = {"decide": not owner.is_uncertain, "cot": spec.uses_cot}
        options |= {"samples": predictor.samples, "top": predictor.top, "adapter": predictor.adapter}
        options |= {name: bool(getattr(predictor, name, None)) for name in ("nearest_examples", "max_choices")}
        if option := next(filter(options.get, options), None):
            raise self.create_error(f"`{option}` is not allowed during training")
        name = predictor.client.select_model(call_site)
        if not isinstance(name, str) or re.match(r"\w\w+:", name):
            raise self.create_error("its model must run in this process")
        model_directory = hub.fetch_model(name, call_site.run.progress)
        # Load a private copy, because calls of `Program.run` share the cached model.
        try:
            with suppress_library_logs(), call_site.run.progress.track_task(f"loading {name}"):
                self._model = LanguageModel(model_directory, _select_training_target(model_directory, call_site))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the model {name}: {error}") from error
        if self._model.model_type == "masked":
            raise self.create_error("its model must be causal or an encoder-decoder")
        self._spec, self._span, self._model_name = spec, predictor.client.span, name
        self.network = self._model.network.requires_grad_(False)
        self._task_type = "CAUSAL_LM" if self._model.model_type == "causal" else "SEQ_2_SEQ_LM"

    def list_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        from neurodl.models.inference.language.field_filling import get_choice_values

        spec, dictionary = self._spec, call_site.run.dictionary
        inputs = spec.template.inputs
        task = spec.resolve_task(self.predicate, self._span, arguments[len(inputs) :])
        if task is None:
            return Answers(np.empty(0, dtype=np.int64), [np.empty(0, dtype=np.int64)] * len(spec.outputs))
        constants = [dictionary.to_constants(arguments[index], column.type) for index, column in enumerate(inputs)]
        requests = spec.template.render_requests(constants)
        if any(request.images for request in requests):
            raise self.create_error("prompts with images are not supported")
        outcomes = list(product(*(get_choice_values(field, task.optional) for field in task.fields)))
        queries = [ModelQuery(self.score_inputs, (task, request)) for request in requests]
        weights = call_site.run.service(SlotTable).add_slots(queries, len(requests) * len(outcomes))
        # The answer "unknown" yields no tuple, and neither does "no" for a predicate without free columns.
        keep_mask = np.array([None not in outcome and bool(spec.outputs or outcome[0]) for outcome in outcomes])
        output_rows = list(compress(outcomes, keep_mask)) * len(requests)
        columns = {
            field.name: dictionary.from_constants([row[index] for row in output_rows], field.type)
            for index, field in enumerate(task.fields)
        }
        rows, weights = np.arange(len(requests)).repeat(keep_mask.sum()), weights[np.tile(keep_mask, len(requests))]
        outputs = [columns[str(column.name)] for column in spec.outputs]
        return Answers(rows, outputs, weights, exclusive=True, identities=[(self.predicate, r) for r in requests])

    def score_inputs(self, inputs: list[_ModelInput]) -> Sequence[Tensor]:
        self._model.device = self.network.device.type if self.network.device.index is None else str(self.network.device)
        answers: dict[_ModelInput, Tensor] = {}
        for task in dict.fromkeys(task for task, _ in inputs):
            requests = [request for request_task, request in inputs if request_task == task]
            try:
                results = self._compute_log_probabilities(task, requests)
                answers.update(zip(product([task], requests), results, strict=True))
            except RowFault as error:
                raise DataError(f"{self._span}: `{self.predicate}`: {error}") from None
            finally:
                # The KV cache was computed with the weights of this training step.
                self._model.kv_cache.clear()
        return [answers[model_input] for model_input in inputs]

    def _compute_log_probabilities(self, task: LanguageTask, requests: list[PromptRequest]) -> Tensor:
        """Return the log-probability of each combination of choices. Fields follow earlier fields' best choices."""
        from neurodl.models.inference.language.field_filling import encode_prompt, get_choice_trie, get_choice_values

        model, log_probabilities = self._model, torch.zeros(len(requests), 1, dtype=torch.float64)
        generated_texts: list[list[str]] = [[] for _ in requests]
        for field in task.fields:
            tries = [get_choice_trie(model, field, task.optional, has_space) for has_space in (False, True)]
            reserved_tokens, values = max(trie.max_length for trie in tries), get_choice_values(field, task.optional)
            rows = zip(requests, generated_texts, strict=True)
            prompts, has_spaces = zip(*(encode_prompt(model, task, *row, reserved_tokens) for row in rows), strict=True)
            probabilities = self._score_choices(list(prompts), [tries[has_space] for has_space in has_spaces])
            log_probabilities = (log_probabilities[:, :, None] + probabilities.log()[:, None]).flatten(1)
            for texts, best in zip(generated_texts, probabilities.argmax(1).tolist(), strict=True):
                texts.append(UNKNOWN if values[best] is None else format_value(values[best], field))
        return log_probabilities

    def _score_choices(self, prompts: list[list[int]], tries: list[TokenTrie]) -> Tensor:
        """Return each prompt's distribution over the choices in its token trie, without pruning the trie."""
        from neurodl.models.inference.language.engine.queries import get_step_limits
        from neurodl.models.inference.language.engine.scheduler import run_rows

        rows = [_score_trie(prompts, tries)]
        return run_rows(self._model, get_step_limits(self._model.device), rows)[0]

    def _write_adapter(self, directory: str | os.PathLike[str], config: Any, weights: dict[str, Tensor]) -> None:
        import safetensors.torch

        config.base_model_name_or_path = self._model_name
        config.save_pretrained(os.fspath(directory))
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
        safetensors.torch.save_file(weights, Path(directory, "adapter_model.safetensors"))


class Lora(_LanguageAdapter):
    """Low-rank adaptation (LoRA) of the model's weights. Other keywords are passed to `peft.LoraConfig`."""

    def __init__(self, rank: int = 8, **config: Any) -> None:
        super().__init__()
        self._options = {"r": _check_positive_integer("rank", rank), "lora_alpha": 2 * rank, **config}

    def attach_predicate(self, call_site: CallSite, owner: Any) -> None:
        from neurodl.models.inference.language.model import import_peft

        peft = import_peft()
        super().attach_predicate(call_site, owner)
        try:
            with suppress_library_logs():
                self._config = peft.LoraConfig(**{"task_type": self._task_type, **self._options})
                peft.inject_adapter_in_model(self._config, self.network).eval()
        except (TypeError, ValueError) as error:
            raise self.create_error(str(error)) from None
        inputs, outputs = self.network.get_input_embeddings(), self.network.get_output_embeddings()
        if inputs.weight is outputs.weight and (hasattr(inputs, "lora_A") or hasattr(outputs, "lora_A")):
            raise self.create_error("its input and output embeddings are tied, so the saved adapter would change both")
        # Optimizer updates would round to zero in half precision.
        for parameter in self.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def save(self, directory: str | os.PathLike[str]) -> None:
        import peft

        weights = peft.get_peft_model_state_dict(self.network, save_embedding_layers=False)
        weights = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
        self._write_adapter(directory, self._config, weights)


class SoftPrompt(_LanguageAdapter):
    """Trainable embeddings before every prompt, initialized from `text`, which is repeated to fill `tokens`."""

    def __init__(self, tokens: int = 16, text: str = "Read the text with care, and choose the right answer. ") -> None:
        super().__init__()
        self._tokens, self._text = _check_positive_integer("tokens", tokens), text

    def attach_predicate(self, call_site: CallSite, owner: Any) -> None:
        super().attach_predicate(call_site, owner)
        if not (tokens := self._model.vocabulary.encode_segments(["", self._text])):
            raise self.create_error("its `text` is empty")
        tokens = (tokens * math.ceil(self._tokens / len(tokens)))[: self._tokens]
        self._model.add_soft_prompt(self.network.get_input_embeddings()(self._model.to_tensor(tokens)))

    def save(self, directory: str | os.PathLike[str]) -> None:
        from neurodl.models.inference.language.model import import_peft

        vectors = self.network.get_input_embeddings().vectors
        sizes = {"num_virtual_tokens": len(vectors), "token_dim": vectors.shape[1], "num_transformer_submodules": 1}
        config = import_peft().PromptTuningConfig(task_type=self._task_type, **sizes)
        self._write_adapter(directory, config, {"prompt_embeddings": vectors})


def _score_trie(prompts: list[list[int]], tries: list[TokenTrie]) -> RowCoroutine[Tensor]:
    """All prompts form one row of the scheduler, so that each trie level adds few nodes to the autograd graph."""
    from neurodl.models.inference.language.engine.queries import Query

    choice_count = len(tries[0].token_sequences)
    # Per query: its prompt's index, its trie node, and the probability of its tokens.
    live, masses = [(row, trie.root) for row, trie in enumerate(tries)], torch.ones(len(tries)).double()
    totals = torch.zeros(len(tries) * choice_count).double()
    while True:
        yield (queries := [Query(prompts[row], node.tokens) for row, node in live])
        edges = [(i, token) for i, (_, node) in enumerate(live) for token in node.children]
        children = [(live[i][0], live[i][1].children[token]) for i, token in edges]
        parents, tokens = torch.tensor(edges).T
        scores = torch.stack([query.scores[0] for query in queries])
        child_masses = masses[parents] * scores[parents, tokens].cpu().double().exp()
        # The choice "card" gets the probability that does not continue to "card lost".
        end_masses = torch.cat([child_masses, masses.index_add(0, parents, -child_masses).clamp(min=0)])
        ends = [(row, [] if node.children else node.terminal_choices) for row, node in children]
        ends += [(row, node.terminal_choices) for row, node in live]
        # Choices with the same tokens divide their probability equally.
        links = [(i, row * choice_count + c, len(tied)) for i, (row, tied) in enumerate(ends) for c in tied]
        sources, targets, tie_counts = torch.tensor(links, dtype=torch.int64).reshape(-1, 3).T
        totals = totals.index_add(0, targets, end_masses[sources] / tie_counts)
        if not (continuing := [index for index, (_, node) in enumerate(children) if node.children]):
            return torch.nn.functional.normalize(totals.view(-1, choice_count).clamp(min=1e-300), p=1, eps=0)
        live, masses = [children[index] for index in continuing], child_masses[continuing]


def _check_positive_integer(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"`{name}` must be an integer of at least 1, got {value!r}")
    return value


def _select_training_target(model_directory: Path, call_site: CallSite) -> Target:
    """An int8 layer has no gradient, so training always uses a float type."""
    device, precision = hub.select_device(call_site.run.options.device), call_site.run.options.precision
    return Target(
        device, select_float_precision(model_directory, device) if precision in ("auto", "int8") else precision
    )
