"""Mutation fuzzing: a mutated program returns a result or raises `neurodl.Error`, and never hangs."""

import random
import re
from contextlib import suppress

import psutil
import pytest

import neurodl
from neurodl.probability import PROVENANCES
from tests.language.test_cases import load_cases
from tests.oracle.trials import get_seeds

TOKEN = re.compile(r'[std]?"(?:\\.|[^"\\])*"|\d+\.\d+|[$@]?\w+|::|:=|\.\.=?|[<>=!]=|\S')
SOURCES = [case.values[0] for case in load_cases() if not re.search("//!|@file", case.values[0])]
PROGRAMS = [TOKEN.findall(re.sub(r"(?m)^//.*", "", source)) for source in SOURCES]
TOKEN_CLASS_PATTERNS = [
    r"\d+",
    r"\d+\.\d+",
    r'".*',
    r"\$\w+",
    r"[iuf](\d+|size)",
    r"[-+*/%]",
    r"[<>]=?|[=!]=",
    r"and|or|implies",
    r"[a-z_]",
    r"count|sum|prod|avg|min|max|exists|top|unique|normalize|softmax|disjunct|uniform|string_join|weighted_\w+",
]
VOCABULARY = sorted({token for program in PROGRAMS for token in program})
TOKEN_CLASSES = [
    [token for token in VOCABULARY if re.fullmatch(token_class, token)] for token_class in TOKEN_CLASS_PATTERNS
]


def mutate_tokens(tokens, rng):
    """Most mutations replace a token by one of the same class, so that the program often still compiles."""
    swaps = [
        (index, token_class)
        for index, token in enumerate(tokens)
        for token_class in TOKEN_CLASSES
        if token in token_class
    ]
    if swaps and rng.random() < 0.8:
        index, token_class = rng.choice(swaps)
        replacement = [rng.choice(token_class)]
    else:
        index = rng.randrange(len(tokens))
        replacement = rng.choice([[], [rng.choice(tokens)], [rng.choice(VOCABULARY), tokens[index]]])
    return tokens[:index] + replacement + tokens[index + 1 :]


def test_mutants():
    # The limit counts the whole process, which may hold other tests' models.
    result_count, max_memory = 0, psutil.Process().memory_info().rss + 2**32
    for seed in (all_seeds := get_seeds(400)):
        rng = random.Random(seed)
        tokens = rng.choice(PROGRAMS)
        for _ in range(rng.randint(1, 3)):
            tokens = mutate_tokens(tokens, rng)
        source, provenance = " ".join(tokens), rng.choice(["exact", rng.choice(PROVENANCES)])
        try:
            with suppress(neurodl.Error):
                program = neurodl.compile(source, provenance=provenance)
                result = program.run(iter_limit=12, timeout=0.5, max_memory=max_memory)
                assert result.render("json")
                result.render("text")
                result_count += 1
        except Exception as error:
            pytest.fail(f"seed {seed}, under {provenance}:\n{source}\n{error!r}")
    assert result_count > len(all_seeds) // 8
