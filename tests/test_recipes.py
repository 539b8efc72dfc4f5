"""Each recipe of `docs/recipes.md` agrees with its SQL in DuckDB.

The data is generated, unless `NEURODL_DATA` names a directory that has `movies/` and `products/`.
"""

import csv
import os
import random
import re
from contextlib import chdir
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import duckdb
import pytest

import neurodl

PREAMBLE, *RECIPES = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8").split("\n### ")
WORDS = ["Thrilling", "tedious,", "a", "the", "script", "acting", "café", "sequel!", "office", "studio", "deluxe"]
SCORES = ["", "", "", "2/4", ".5/4", "3.5/4.0", "5 / 5", "83/100", "7/10", "A", "A-", "B+", "4", "Recommended"]


def get_code(section, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", section, flags=re.DOTALL))


def write_csv(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(), *rows])


def generate_data(directory):
    rng = random.Random(0)
    movies = ["get_out", "1193230-state_of_play", "taken_3", "alien", "moon", "nope", "up"]
    dates = [date(2013, 1, 1) + timedelta(rng.randrange(2000)) for _ in range(60)]
    reviews = [
        (
            rng.choice(movies),
            review_id,
            rng.choice(dates),
            " ".join(rng.sample(WORDS, 4)),
            sentiment,
            rng.choice(SCORES),
        )
        for review_id, sentiment in enumerate(rng.choices(["POSITIVE", "NEGATIVE"], k=300))
    ]
    write_csv(directory / "movies/reviews.csv", "movie review date text sentiment score", reviews + reviews[:9])
    for name, missing_price_rate in (("left", 0.15), ("right", 0)):
        texts = [
            f"{' '.join(rng.sample(WORDS, 3))} |{rng.choice(['', ' adobe', ' intuit', ' sierra'])}"
            + f" | {round(rng.expovariate(0.02))}.95" * (rng.random() >= missing_price_rate)
            for _ in range(100)
        ]
        write_csv(directory / f"products/{name}.csv", "id text", enumerate(texts))
    write_csv(directory / "products/matches.csv", "left right", [(rng.randrange(100), right) for right in range(70)])
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return os.environ.get("NEURODL_DATA") or generate_data(tmp_path_factory.mktemp("recipes"))


@pytest.fixture(scope="module")
def connection(data_directory):
    with chdir(data_directory), duckdb.connect() as connection:
        yield connection.execute(get_code(PREAMBLE, "sql").replace("\ncreate", ";\ncreate"))


def normalize_value(value):
    if isinstance(value, date):
        return (value if isinstance(value, datetime) else datetime.combine(value, time())).replace(tzinfo=UTC)
    return float(f"{value:.10g}") if isinstance(value, float) else value


@pytest.mark.filterwarnings("error::neurodl.NeurodlWarning")
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.partition("\n")[0])
def test_recipe(recipe, connection):
    source = get_code(recipe, "ndl")
    [relation] = neurodl.compile(get_code(PREAMBLE, "ndl") + source).run().values()
    expected_rows = connection.execute(get_code(recipe, "sql")).fetchall()
    actual, expected = ([tuple(map(normalize_value, row)) for row in rows] for rows in (relation, expected_rows))
    if "order by" not in source:
        actual, expected = sorted(actual, key=repr), sorted(expected, key=repr)
    assert actual == expected != []
