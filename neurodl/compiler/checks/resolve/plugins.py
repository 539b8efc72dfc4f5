"""Loads plugins from entry points. Listing them is slow, so it happens only for a name that nothing else defines."""

from functools import cache
from typing import TYPE_CHECKING, Any

from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.errors import Span

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ATTRIBUTES = "neurodl.attributes"
BUILTINS = "neurodl.builtins"


@cache
def get_entry_points(group: str) -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=group)}


def load_plugin(group: str, name: str, span: Span, report: DiagnosticReport) -> Any:
    """Return None if `group` has no plugin `name`, or after reporting that its import failed."""
    if (entry := get_entry_points(group).get(name)) is None:
        return None
    try:
        return entry.load()
    except Exception as error:
        report.add(codes.PLUGIN_FAILED, span, name=name, reason=f"{type(error).__name__}: {error}")
        return None
