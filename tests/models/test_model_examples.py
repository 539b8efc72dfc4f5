import runpy
from pathlib import Path

import neurodl
from neurodl.testing import FakeModel

ROOT = Path(__file__).parents[2]


def test_mountains():
    result = neurodl.load(ROOT / "programs/mountains.ndl", model=FakeModel(len)).run()
    assert list(result["mount_height"]) == [("Everest", 7), ("Fuji", 4), ("K2", 2), ("Mt. Blanc", 9)]


def test_help_desk_routes_uncertain_tickets_to_triage():
    model = FakeModel({"refund": {"billing": 0.9, "login": 0.1}, "hmm": {"billing": 0.5, "login": 0.5}})
    desk = runpy.run_path(str(ROOT / "examples/embedding.py"))["HelpDesk"](model)
    assert desk.route_tickets({1: "refund", 2: "hmm"}) == {1: "finance", 2: "triage"}
