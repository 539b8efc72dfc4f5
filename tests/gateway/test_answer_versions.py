"""Reuse of the answers that were cached before a backend's answer version changed."""

import pytest

from neurodl.errors import NeurodlWarning
from tests.gateway.doubles import UppercaseBackend, request_answers


class VersionedBackend(UppercaseBackend):
    """Version 0 is valid only for answers of one character."""

    def get_answer_version(self, task):
        return 1

    def is_unversioned_answer_valid(self, task, model_input, answer):
        return len(answer) == 1


def test_only_invalid_unversioned_answers_are_requested_again():
    request_answers(UppercaseBackend(), ["a", "bb"])
    for expected_requests in ["bb", "c"], []:
        backend = VersionedBackend()
        assert request_answers(backend, ["a", "bb", "c"]).answers == ["A", "BB", "C"]
        assert backend.received_inputs == expected_requests


def test_cached_only_uses_invalid_unversioned_answers_with_a_warning():
    request_answers(UppercaseBackend(), ["a", "bb"])
    with pytest.warns(NeurodlWarning, match="an earlier release"):
        assert request_answers(VersionedBackend(known_origin=None), ["a", "bb"], cached_only=True).answers == [
            "A",
            "BB",
        ]
