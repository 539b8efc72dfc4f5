"""Congestion control, retries and interruption of requests to a remote backend."""

import _thread
import threading
import time

import pytest

from neurodl.errors import LimitError, ModelError
from neurodl.gateway import Transient
from neurodl.gateway.dispatch import congestion_control
from tests.gateway.doubles import UppercaseBackend, create_inputs, request_answers


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(congestion_control, "INITIAL_BACKOFF_SECONDS", 0.0005)


def list_cache_misses(inputs):
    backend = UppercaseBackend()
    request_answers(backend, inputs)
    return backend.received_inputs


def test_concurrency_grows_to_its_limit_and_no_further():
    window_full = threading.Event()

    def on_request(text, attempt):
        if backend.in_flight == 128:
            window_full.set()
        if int(text[1:]) >= 100:
            window_full.wait(20)

    backend = UppercaseBackend(remote=True, hook=on_request)
    assert request_answers(backend, create_inputs(400)).answers == [text.upper() for text in create_inputs(400)]
    assert backend.max_in_flight == 128


def test_concurrency_adapts_to_a_server_with_few_slots():
    slots = threading.Semaphore(3)

    def on_request(text, attempt):
        if not slots.acquire(blocking=False):
            raise Transient("slow down", throttled=True)
        time.sleep(0.01)
        slots.release()

    backend = UppercaseBackend(remote=True, hook=on_request)
    assert request_answers(backend, create_inputs(120)).answers == [text.upper() for text in create_inputs(120)]
    assert len(backend.received_inputs) < 200


def test_a_transient_error_is_retried_within_the_budget():
    def on_request(text, attempt):
        if attempt < 3:
            raise Transient("502")

    backend = UppercaseBackend(remote=True, hook=on_request)
    assert request_answers(backend, ["a", "b"], max_calls=2).answers == ["A", "B"]


@pytest.mark.parametrize("throttled", [False, True])
def test_a_dead_server_gets_a_bounded_number_of_requests(throttled):
    def on_request(text, attempt):
        raise Transient("out of order", throttled=throttled)

    backend = UppercaseBackend(remote=True, hook=on_request)
    with pytest.raises(ModelError, match=r"out of order \(tried \d+ times\)"):
        request_answers(backend, create_inputs(1000), keep_going=True)
    assert len(backend.received_inputs) <= 8 * 10


def test_retry_after_sets_the_delay():
    assert congestion_control.get_retry_delay(Transient("", retry_after=7.5, throttled=True), 1) == 7.5

    def on_request(text, attempt):
        raise Transient("quota exceeded", retry_after=86_400, throttled=True)

    with pytest.raises(ModelError, match="asks to wait 86400 s"):
        request_answers(UppercaseBackend(remote=True, hook=on_request), ["a"])


def test_the_delay_is_never_shorter_than_the_backoff_and_outlasts_a_minute(monkeypatch):
    monkeypatch.setattr(congestion_control, "INITIAL_BACKOFF_SECONDS", 0.25)
    monkeypatch.setattr(congestion_control.random, "uniform", min)
    error = Transient("", retry_after=0, throttled=True)
    delays = [
        congestion_control.get_retry_delay(error, count)
        for count in range(1, congestion_control.MAX_THROTTLED_RETRIES + 1)
    ]
    assert min(delays) > 0.1 and sum(delays) > 60


@pytest.mark.parametrize("error", [ModelError("wrong key"), ZeroDivisionError("a plugin's bug")])
def test_requests_in_flight_are_stored_after_a_failure(error):
    barrier = threading.Barrier(5)

    def on_request(text, attempt):
        barrier.wait(20)
        if text == "w2":
            raise error
        time.sleep(0.05)

    with pytest.raises(type(error)):
        request_answers(UppercaseBackend(remote=True, hook=on_request), create_inputs(5))
    assert list_cache_misses(create_inputs(5)) == ["w2"]


def test_ctrl_c_stores_late_answers_and_abandons_a_hanging_request():
    barrier, test_finished = threading.Barrier(3, action=_thread.interrupt_main), threading.Event()

    def on_request(text, attempt):
        barrier.wait(20)
        test_finished.wait(60 if text == "w1" else 0.25)

    with pytest.raises(KeyboardInterrupt):
        request_answers(UppercaseBackend(remote=True, hook=on_request), create_inputs(3))
    test_finished.set()
    assert list_cache_misses(create_inputs(3)) == ["w1"]


def test_the_timeout_interrupts_a_backoff():
    def on_request(text, attempt):
        raise Transient("slow down", retry_after=300, throttled=True)

    with pytest.raises(LimitError, match="while calling test:shouter"):
        request_answers(UppercaseBackend(remote=True, hook=on_request), ["a"], timeout=0.2)


def test_a_run_continues_when_no_thread_can_be_started(monkeypatch):
    def raise_thread_error(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", raise_thread_error)
    assert request_answers(UppercaseBackend(remote=True), create_inputs(3), quiet=True).answers == ["W0", "W1", "W2"]
