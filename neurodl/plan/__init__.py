"""The evaluation plan, which the planner produces and the evaluator executes."""

from neurodl.plan.formatting import format_plan
from neurodl.plan.nodes import Plan

__all__ = ["Plan", "format_plan"]
