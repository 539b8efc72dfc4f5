"""Renders an explanation as indented text, with proofs drawn as trees."""

from collections.abc import Iterator
from itertools import chain

from neurodl.explain.model import ExplanationData, ProofData
from neurodl.explain.render import outline
from neurodl.values.escapes import escape_controls


def render_text(explanation: ExplanationData) -> str:
    lines = [outline.format_headline(explanation), *explanation.notes]
    for section in _iter_sections(explanation):
        lines += ["", *section]
    return "".join(f"{escape_controls(line)}\n" for line in lines)


def _iter_sections(explanation: ExplanationData) -> Iterator[list[str]]:
    for number, proof in enumerate(explanation.proofs, 1):
        title = f"Proof {number}, with probability {outline.format_probability(proof)}:"
        if not outline.format_probability(proof):
            yield _format_proof(proof)
        elif results := _find_changed_aggregates(explanation.proofs[0], proof):
            yield [f"{title} as proof 1, but {' and '.join(results)}"]
        else:
            yield [title, *_format_proof(proof)]
    if explanation.influences:
        lines = ["The probability depends most on:", f"  {'if true':>11}  {'if false':>11}"]
        for influence in explanation.influences:
            step = f"{outline.format_label(influence.step)}  [{outline.format_origin(influence.step)}]"
            lines.append(f"  {influence.if_true:11.6g}  {influence.if_false:11.6g}  {step}")
        yield lines
    for stop in explanation.stops:
        causes = (f"    {line}" for cause in stop.causes for line in _format_cause(cause))
        yield [f"{stop.place}: {stop.rule}", *(f"  {line}" for line in outline.iter_stop_lines(stop)), *causes]
    yield from map(_format_cause, explanation.causes)


def _find_changed_aggregates(first_proof: ProofData, proof: ProofData) -> list[str]:
    """Return the texts of the aggregate steps that differ, or `[]` if the proofs differ in anything else."""
    texts: dict[str, None] = {}
    pending, visited = [(0, 0)], set()
    while pending:
        if (indices := pending.pop()) in visited:
            continue
        visited.add(indices)
        first_step, step = first_proof.steps[indices[0]], proof.steps[indices[1]]
        if (first_step.kind, first_step.place) != (step.kind, step.place):
            return []
        if step.kind == "aggregate":
            if step.text != first_step.text:
                texts[step.text] = None
        elif len(step.premises) != len(first_step.premises) or (step.kind != "rule" and step != first_step):
            return []
        else:
            pending += reversed([*zip(first_step.premises, step.premises, strict=True)])
    return list(texts)


def _format_cause(cause: ExplanationData) -> list[str]:
    lines = chain(cause.notes, *_iter_sections(cause))
    return [outline.format_headline(cause), *(f"  {line}".rstrip() for line in lines)]


def _format_proof(proof: ProofData) -> list[str]:
    """Return the lines of the proof's trees, separated by empty lines."""
    return [line for root in outline.build_outline(proof) for line in ("", *_iter_tree_lines(root, "", ""))][1:]


def _iter_tree_lines(node: outline.OutlineNode, prefix: str, indent: str) -> Iterator[str]:
    """`prefix` precedes the node's first line, and `indent` all later lines."""
    label = outline.format_label(node.step)
    if node.is_reference:
        yield f"{prefix}{label}  [see ({node.number})]"
        return
    yield f"{prefix}{f'({node.number}) ' if node.number else ''}{label}  [{outline.format_origin(node.step)}]"
    yield from (f"{indent}  > {line}" for line in (node.step.prompt or "").splitlines())
    for child in node.children:
        connector, continuation = ("└─ ", "   ") if child is node.children[-1] else ("├─ ", "│  ")
        yield from _iter_tree_lines(child, indent + connector, indent + continuation)
