"""A fake backend and helpers that send requests to it, for tests and for the subprocesses that they start."""

import threading
from typing import override

from neurodl.errors import Source, Span
from neurodl.gateway import Backend, Gateway, Origin, Questions, Reply
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options

SPAN = Span(Source("shout.ndl", ""), 0, 0)
FIRST_ORIGIN = Origin("http://first.test/v1", "r1")


class UppercaseBackend(Backend):
    """Answers each text in upper case. `hook(text, attempt)` runs first, and may raise or return another outcome."""

    name = "test:shouter"

    def __init__(
        self, *, known_origin=FIRST_ORIGIN, resolved_origin=FIRST_ORIGIN, remote=False, batch_size=1, hook=None
    ):
        self.known_origin, self.resolved_origin, self.hook = known_origin, resolved_origin, hook
        self.remote, self.batch_size = remote, batch_size
        self.received_inputs, self.attempts, self.resolve_count = [], {}, 0
        self.in_flight = self.max_in_flight = 0
        self._lock = threading.Lock()

    @override
    def origin(self):
        return self.known_origin

    @override
    def resolve(self):
        self.resolve_count += 1
        return self.resolved_origin

    def estimate_tokens(self, task, inputs):
        return sum(map(len, inputs))

    def answer(self, task, inputs):
        with self._lock:
            self.received_inputs += inputs
            self.attempts.update({text: self.attempts.get(text, 0) + 1 for text in inputs})
            self.in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            return [
                (self.hook and self.hook(text, self.attempts[text])) or Reply(text.upper(), 3, 1) for text in inputs
            ]
        finally:
            with self._lock:
                self.in_flight -= 1


def create_inputs(count):
    return [f"w{number}" for number in range(count)]


def request_in_execution(execution, backend, inputs, task="shout", predicate="uppercase", **request):
    questions = Questions(
        predicate=predicate,
        span=SPAN,
        task=task,
        inputs=inputs,
        describe=lambda row: f"({inputs[row]})",
        answer_type=str,
        **request,
    )
    return execution.service(Gateway).ask(backend, questions)


def request_answers(backend, inputs, task="shout", keep_going=False, **options):
    with Execution(Options(**options)) as execution:
        return request_in_execution(execution, backend, inputs, task, keep_going=keep_going)
