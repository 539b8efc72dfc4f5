"""`Explanation` and `Proof`, which users receive: the data of `model.py` with text, JSON, DOT and HTML output."""

import json
import math
from datetime import datetime
from typing import Any

from msgspec import Struct, structs

from neurodl.errors import UsageError
from neurodl.explain.model import ExplanationData, ProofData
from neurodl.explain.render import dot, html, text


class Proof(ProofData):
    """One proof of a fact. `steps[0]` is the conclusion."""

    def __repr__(self) -> str:
        return f"<neurodl proof of {self.steps[0].text} in {len(self.steps)} steps>"

    def _repr_html_(self) -> str:
        return html.render_notebook_html(self)


class Explanation(ExplanationData):
    """Why a fact holds, or why it does not."""

    def render(self, format: str = "text") -> str:
        """Return the explanation in the format `text`, `json`, or `dot` for Graphviz."""
        if format == "json":
            return json.dumps(self.to_dict()) + "\n"
        if format not in ("text", "dot"):
            raise UsageError(f"an explanation has no format {format!r}; choose from text, json, dot")
        return dot.render_dot(self) if format == "dot" else text.render_text(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the `json` format."""
        return _to_json_value(self)

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_html_(self) -> str:
        return html.render_notebook_html(self)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Struct):
        return {name: _to_json_value(field) for name, field in structs.asdict(value).items() if field is not None}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.isoformat() if isinstance(value, datetime) else str(value)
