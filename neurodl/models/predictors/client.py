"""Selects the model of one predicate or function, checks that the program may use it, and calls it."""

import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from neurodl.errors import Span, UsageError
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend, Gateway, GatewayResults, Questions
from neurodl.models.hub.snapshots import get_repository_directory
from neurodl.runtime.configuration import ENDPOINT_PREFIX, PROVIDERS, is_endpoint_name, qualify_model_name
from neurodl.runtime.execution import Execution
from neurodl.runtime.filesystem.change_detection import TrackingPolicy

DEFAULT_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROVIDER_PREFIXES = (ENDPOINT_PREFIX, *(f"{provider}:" for provider in PROVIDERS))


class ValueBackend(Backend):
    """A backend that the host program passes as `model=`. It maps a row's bound values to its answer in one call."""

    def returns_vector(self, value: Any) -> bool:
        """Return whether this backend is an encoder, whose answer to `value` is a vector. This counts as no call."""
        raise NotImplementedError


class ModelClient(Struct, frozen=True, kw_only=True):
    # The name of the predicate or function.
    name: str
    # The attribute's `model` option.
    declared_model: str | None = None
    # The option as written, if `declared_model` adds a provider to it. An endpoint of this name takes precedence.
    unprefixed_model: str | None = None
    # It needs the same permissions as `declared_model`. None stands for `DEFAULT_LANGUAGE_MODEL`, which needs none.
    default_model: str | None = None
    # If the user's model for all predicates, as in `--model NAME`, has one of these types, it replaces the default.
    global_model_types: tuple[type, ...] = ()
    # The base of relative model paths, and the location in error messages. Both default to those of the call site.
    directory: Path | None = None
    span: Span | None = None
    on_error: str | None = None
    debug: bool = False
    # As in `Questions`.
    is_auxiliary: bool = False

    def find_user_model(self, call_site: CallSite) -> str | ValueBackend | None:
        """Return the model that the run's `model` option selects for this predicate, if any."""
        models = call_site.run.options.model
        keys: list[str | None] = [self.name, self.name.removeprefix("$")]
        if not self.declared_model and isinstance(models.get(None), self.global_model_types):
            keys.append(None)
        model = next((models[key] for key in keys if key in models), None)
        if not isinstance(model, str | os.PathLike | ValueBackend | None):
            raise UsageError(f"the model of `{self.name}` must be a name or a FakeModel, not {model!r}")
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    def select_model(self, call_site: CallSite) -> str | ValueBackend:
        """Return the user's model, or else the program's. A name is a directory, a repository or `provider:NAME`."""
        model = self.find_user_model(call_site)
        if model is None:
            name = self.declared_model or self.default_model
            if self.unprefixed_model and is_endpoint_name(self.unprefixed_model, call_site.run):
                name = self.unprefixed_model
            model = self._authorize_model(call_site, name) if name else DEFAULT_LANGUAGE_MODEL
        elif isinstance(model, str):
            model = qualify_model_name(model, call_site.run)
        if isinstance(policy := call_site.run.policy, TrackingPolicy) and isinstance(model, str):
            # The REPL and `--watch` recompute when the model's files or its downloaded revision change.
            policy.track_path(Path(model) if os.path.isdir(model) else get_repository_directory(model) / "refs")
        return model

    def _authorize_model(self, call_site: CallSite, name: str) -> str:
        """Check that the program may use the model `name`, and resolve the name if it is a relative directory."""
        options, policy = call_site.run.options, call_site.run.policy
        is_named_by_user, name = name in options.model.values(), qualify_model_name(name, call_site.run)
        if not name.startswith(PROVIDER_PREFIXES):
            directory = self.directory or call_site.directory
            policy.check_model_path(name, directory)
            return str(directory / name) if os.path.isdir(directory / name) else name
        if not (is_named_by_user or options.cached_only or options.dry_run):
            policy.require_permission("remote", f"{call_site.span}: `{self.name}` calls {name}")
        return name

    def call_model(
        self,
        call_site: CallSite,
        backend: Backend,
        task: Any,
        inputs: Sequence[Any],
        describe_input: Callable[[int], str],
        answer_type: Any,
        validate_answers: Callable[[list[Any]], None] | None = None,
        format_prompt: Callable[[int], str] | None = None,
    ) -> GatewayResults:
        """Return one answer per input. An input of None causes no call, and has the answer None.

        `describe_input` and `format_prompt` take an index in `inputs`. They serve error messages and `debug`.
        """
        indices = [index for index, model_input in enumerate(inputs) if model_input is not None]
        if not indices:
            return GatewayResults([None] * len(inputs), [b""] * len(inputs), [])
        is_complete = len(indices) == len(inputs)
        questions = Questions(
            predicate=self.name,
            span=self.span or call_site.span,
            task=task,
            inputs=inputs if is_complete else [inputs[index] for index in indices],
            describe=lambda index: describe_input(indices[index]),
            answer_type=answer_type,
            check=validate_answers,
            keep_going=self.on_error is not None,
            is_auxiliary=self.is_auxiliary,
            debug=(lambda index: format_prompt(indices[index])) if self.debug and format_prompt else None,
        )
        results = call_site.run.service(Gateway).ask(backend, questions)
        return results if is_complete else results.scatter_rows(indices, len(inputs))

    def print_answer(self, call_site: CallSite, bound_values: Sequence[Any], answer_text: str) -> None:
        call_site.run.progress.print_message(f"[{self.name}] {describe_values(bound_values)}: {answer_text}")


def get_shared_backend[Result](call_site: CallSite, key: Hashable, create_backend: Callable[[], Result]) -> Result:
    """Memoize `create_backend` by `key` for one run, so that a model's origin and limits are determined once."""
    backends = call_site.run.service(_create_backend_cache)
    return backends[key] if key in backends else backends.setdefault(key, create_backend())


def _create_backend_cache(execution: Execution) -> dict[Hashable, Any]:
    return {}


def describe_values(values: Sequence[Any]) -> str:
    """Format bound values for a message. A long text is shortened, and an image appears as its file name."""

    def describe_value(value: Any) -> str:
        if isinstance(value, str):
            return repr(value if len(value) <= 80 else value[:77] + "...")
        return getattr(value, "name", None) or repr(value)

    return ", ".join(map(describe_value, values))
