"""A context manager that disables one planner pass."""

from unittest import mock

from neurodl.compiler import planner


def disable_pass(rewrite):
    remaining = [planner_pass for planner_pass in planner.PASSES if planner_pass.rewrite is not rewrite]
    assert len(remaining) < len(planner.PASSES)
    return mock.patch.object(planner, "PASSES", remaining)
