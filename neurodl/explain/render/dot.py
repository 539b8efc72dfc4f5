"""Renders an explanation in Graphviz's DOT language, with one cluster for each proof."""

from collections.abc import Iterator

from neurodl.explain.model import ExplanationData
from neurodl.explain.render import outline
from neurodl.values.escapes import escape_controls

# Graphviz interprets backslashes and HTML entities in a string.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def render_dot(explanation: ExplanationData) -> str:
    title = _quote_lines(outline.format_headline(explanation), *explanation.notes)
    lines = [f"label={title}; labelloc=t; rankdir=BT; node [shape=box];"]
    if explanation.stops or explanation.causes:
        lines.append(f"fact [label={_quote_lines(explanation.fact)}, style=dashed];")
    lines += _iter_statements(explanation, "")
    return "digraph why {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _iter_statements(explanation: ExplanationData, prefix: str) -> Iterator[str]:
    """Yield the statements below the node `{prefix}fact`. `prefix` makes the node names of a cause unique."""
    for number, proof in enumerate(explanation.proofs, 1):
        suffix = (probability := outline.format_probability(proof)) and f", with probability {probability}"
        name = f"{prefix}p{number}"
        yield f"subgraph cluster_{prefix}{number} {{ label={_quote_lines(f'Proof {number}{suffix}')};"
        for index, step in enumerate(proof.steps):
            lines = outline.format_label(step), outline.format_origin(step), *(step.prompt or "").splitlines()
            style = outline.format_probability(step) and ", style=rounded"
            yield f"  {name}_{index} [label={_quote_lines(*lines)}{style}];"
            yield from (f"  {name}_{premise} -> {name}_{index};" for premise in step.premises)
        yield "}"
        if prefix or explanation.causes:
            yield f"{name}_0 -> {prefix}fact;"
    causes_by_node = {f"{prefix}fact": explanation.causes}
    for number, stop in enumerate(explanation.stops, 1):
        name = f"{prefix}stop{number}"
        yield f"{name} [label={_quote_lines(f'{stop.place}: {stop.rule}', *outline.iter_stop_lines(stop))}];"
        yield f"{name} -> {prefix}fact [style=dashed];"
        causes_by_node[name] = stop.causes
    for name, causes in causes_by_node.items():
        for number, cause in enumerate(causes, 1):
            label = _quote_lines(outline.format_headline(cause), *cause.notes)
            yield f"{name}_{number}_fact [label={label}, style=dashed];"
            yield f"{name}_{number}_fact -> {name} [style=dashed];"
            yield from _iter_statements(cause, f"{name}_{number}_")


def _quote_lines(*lines: str) -> str:
    return '"' + "\\n".join(escape_controls(line).translate(_ESCAPES) for line in lines) + '"'
