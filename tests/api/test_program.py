"""`Program`: options, pickling, concurrent runs and cancellation."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel

ROUTES = """
type road(start: i32, end: i32)
rel route(a, b) = road(a, b) or (route(a, m) and road(m, b))
query route
"""
MODEL_PROGRAM = """
@gpt("The capital of {{land}} is {{city}}")
type capital(bound land: String, free city: String)
type land(String)
rel seat(l, c) = land(l) and capital(l, c)
query seat
"""


def test_a_result_has_sorted_python_values():
    route = neurodl.compile(ROUTES).run({"road": [(2, 3), (1, 2), (1, 2)]})["route"]
    assert list(route) == [(1, 2), (1, 3), (2, 3)]
    assert {type(value) for row in route for value in row} == {int}
    assert (len(route), route[-1], route[:1], route.columns) == (3, (2, 3), [(1, 2)], ["a", "b"])
    assert (1, 3) in route
    assert route.probabilities() == dict.fromkeys(route, 1.0)


def test_concurrent_runs_are_isolated():
    program = neurodl.compile(ROUTES)

    def count_routes(size):
        return len(program.run({"road": [(n, n + 1) for n in range(size)]})["route"])

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count_routes, range(40))) == [size * (size + 1) // 2 for size in range(40)]


def test_run_overrides_the_options_of_compile():
    program = neurodl.compile("rel r = {0.5::1, 0.2::2}", provenance="unit")
    assert str(program.run()) == "r: {(1), (2)}"
    assert str(program.run(provenance=None, min_probability=0.5)) == "r: {0.5::(1)}"
    assert str(program.run(provenance="exact", evidence="r(2)", query="r(2)")) == "r(2): {1::(2)}"
    assert str(program.run()) == "r: {(1), (2)}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provenanse": "unit"}, "`provenance`"),
        ({"provenance": "exakt"}, "`exact`"),
        ({"provenanse": None}, "`provenance`"),
        ({"k": 0}, "-k must be an integer, 1 or more, not 0"),
        ({"seed": True}, "--seed must be an integer"),
        ({"quiet": "yes"}, "True or False"),
        ({"timeout": [1]}, "seconds"),
        ({"min_probability": 1.5}, "0 to 1"),
        ({"timeout": float("nan")}, "seconds"),
        ({"allow": "remote,writ"}, "`write`"),
        ({"max_memory": "lots"}, "size"),
        ({"sample": {"raod": 3}}, "`road`"),
        ({"sample": "road"}, "RELATION=N"),
        ({"model": {"route": "m"}}, "`route`"),
        ({"no_cache": True, "cached_only": True}, "cache"),
        ({"output": "rout=x.csv"}, "`route`"),
        ({"output": "x.unknown"}, "format"),
    ],
)
def test_an_invalid_option_is_a_usage_error(options, message):
    with pytest.raises(neurodl.UsageError, match=message):
        neurodl.compile(ROUTES).run(**options)


def test_a_dict_option_is_merged_key_by_key():
    program = neurodl.compile("rel a = {1, 2, 3}  rel b = {1, 2, 3}", sample={"a": 1})
    assert [len(rows) for rows in program.run(sample="b=2").values()] == [1, 2]
    assert [len(rows) for rows in program.run(sample=None).values()] == [3, 3]


def test_an_unknown_name_suggests_a_known_one():
    program = neurodl.compile(ROUTES)
    with pytest.raises(neurodl.Error, match="did you mean `road`"):
        program.run({"roads": [(1, 2)]})
    result = program.run(query=["route", "route(1, _)"])
    with pytest.raises(KeyError, match="did you mean `route`"):
        result["rout"]
    assert "rout" not in result
    assert result["route(1,_)"].name == "route(1, _)"


def test_a_pickled_program_includes_its_imports(tmp_path):
    (tmp_path / "part.ndl").write_text("rel r = {0.5::1, 0.5::2}")
    (tmp_path / "main.ndl").write_text('import "part.ndl"\nquery r')
    program = neurodl.load(tmp_path / "main.ndl", provenance="unit")
    for path in tmp_path.iterdir():
        path.unlink()
    assert str(pickle.loads(pickle.dumps(program)).run(query="r(2)")) == "r(2): {(2)}"


def test_a_program_copies_its_options():
    queries = ["a"]
    program = neurodl.compile("rel a(1)\nrel b(2)", query=queries)
    queries.append("b")
    assert list(program.run()) == list(pickle.loads(pickle.dumps(program)).run()) == ["a"]


@pytest.mark.parametrize("provenance", ["exact", "sample", "unit", "proofs", "minmaxprob"])
def test_a_pickled_result_contains_only_queried_rows(provenance, tmp_path):
    source = (
        MODEL_PROGRAM
        + """
        type Size = SMALL | LARGE
        type mixed(s: Size, name: String, big: i128, at: DateTime, x: f32)
        rel 0.5::mixed(LARGE, "b", 100000000000000000000000, t"9000-01-01", 0.1)
        rel mixed(SMALL, "a", 1, t"2030-01-01", 2)
        rel lone(x) = unheard_of(x)
        rel done() = private(_)
        type picture(Tensor)
        query mixed  query done  query picture
        """
    )
    Image.new("RGB", (2, 2)).save(tmp_path / "dot.png")
    program = neurodl.compile(source, model=FakeModel(lambda prompt: "Lima"), provenance=provenance)
    result = program.run({"land": ["Peru"], "private": ["s3cret"], "picture": [tmp_path / "dot.png"]})
    pickled = pickle.dumps(result)
    copy = pickle.loads(pickled)
    assert b"s3cret" not in pickled
    assert {name: relation.probabilities() for name, relation in copy.items()} == {
        name: relation.probabilities() for name, relation in result.items()
    }
    assert (repr(copy), copy.render("json")) == (repr(result), result.render("json"))
    assert list(map(str, copy.warnings)) == list(map(str, result.warnings)) != []
    assert copy.stats.model_calls == result.stats.model_calls
    copy.save(tmp_path / "mixed.csv", "mixed")
    assert "LARGE" in (tmp_path / "mixed.csv").read_text("utf-8")
    with pytest.raises(neurodl.UsageError, match="only its rows"):
        copy.render("html")
    with pytest.raises(neurodl.UsageError, match="only its rows"):
        copy.why("done()")


def test_errors_survive_pickling():
    with pytest.raises(neurodl.CompileError) as raised:
        neurodl.compile("rel r(x) = ")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_facts_suppress_the_empty_relation_warning():
    program = neurodl.compile("rel b(x) = a(x)")
    assert program.warnings
    assert not program.run({"a": [1]}).warnings


def test_a_dry_run_counts_model_calls_without_making_them():
    model = FakeModel(lambda prompt: "Lima")
    program = neurodl.compile(MODEL_PROGRAM, model=model)
    facts = {"land": ["Peru", "Chile"]}
    dry_result = program.run(facts, dry_run=True)
    assert (dry_result.stats.model_calls, len(dry_result), len(model.calls)) == (2, 0, 0)
    assert program.run(facts).stats.model_calls == len(model.calls) == 2


def test_outputs_are_validated_before_any_model_call(tmp_path):
    model = FakeModel(lambda prompt: "Lima")
    program = neurodl.compile(MODEL_PROGRAM, model=model)
    for options in ({"output": tmp_path / "no/seat.csv"}, {"output": tmp_path / "x.csv", "query": ["seat", "land"]}):
        with pytest.raises(neurodl.UsageError):
            program.run({"land": ["Peru"]}, **options)
    assert not model.calls


def test_arun_and_run_inside_an_event_loop():
    program = neurodl.compile(ROUTES)

    async def run_sync_and_async():
        results = await asyncio.gather(*(program.arun({"road": [(n, 9)]}) for n in range(2)))
        return [list(result["route"]) for result in (*results, program.run())]

    assert asyncio.run(run_sync_and_async()) == [[(0, 9)], [(1, 9)], []]


def test_cancelling_arun_stops_the_run():
    started = threading.Event()

    @neurodl.function
    def get_successor(n: int) -> int:
        started.set()
        return n + 1

    infinite_program = neurodl.compile("rel n(0)\nrel n($get_successor(x)) = n(x)", extensions=[get_successor])

    async def cancel_task():
        task = asyncio.create_task(infinite_program.arun())
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await task

    # This returns only once the run's thread has ended.
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_task())


def test_cancelling_arun_before_it_evaluates_writes_nothing(tmp_path):
    started, cancelled = threading.Event(), threading.Event()

    def generate_rows():
        started.set()
        cancelled.wait(30)
        yield 1, 2

    async def cancel_task():
        task = asyncio.create_task(neurodl.compile(ROUTES).arun({"road": generate_rows()}, output=tmp_path / "r.csv"))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(cancel_task())
    assert not list(tmp_path.iterdir())


def test_an_output_matches_its_query_regardless_of_whitespace(tmp_path):
    path = tmp_path / "from_one.csv"
    neurodl.compile(ROUTES).run({"road": [(1, 2)]}, query="route(1,_)", output=f"route(1,_)={path}")
    assert path.read_text("utf-8").split() == ["a,b", "1,2"]
