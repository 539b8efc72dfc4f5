"""The sort order of dictionary-encoded strings."""

import random

import pytest

from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import Type


@pytest.mark.parametrize("count", [0, 1, 200, 5000])
def test_texts_are_ordered_by_code_point_in_any_number_of_buckets(count, monkeypatch):
    monkeypatch.setattr("neurodl.values.dictionary._BATCH_SIZE", 64)
    rng = random.Random(count)
    texts = ["".join(rng.choices("aZé\ud800\U0001f600", k=rng.randrange(7))) for _ in range(count)]
    codes = (dictionary := ValueDictionary()).encode_constants(texts, Type.STRING)
    assert [texts[index] for index in dictionary.get_sort_keys(codes, Type.STRING).argsort()] == sorted(texts)
