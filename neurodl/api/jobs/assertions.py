"""Checks a program's assertions against the evaluated relations, and formats their counter-examples."""

from collections.abc import Iterator, Mapping

from neurodl.errors import DataError
from neurodl.foreign.nulls import replace_nulls
from neurodl.io.write.display import format_tags, select_most_probable
from neurodl.io.write.output import OutputRelation
from neurodl.ir.program import Assertion
from neurodl.values.escapes import escape_controls
from neurodl.values.text import format_constant

_MAX_EXAMPLES = 5
_MAX_TEXT_LENGTH = 200


def check_assertions(assertions: tuple[Assertion, ...], relations: Mapping[str, OutputRelation]) -> None:
    """Raise `DataError` for all false `assertions`. `relations` has the possible rows of their relations."""
    messages = []
    for assertion in assertions:
        if violated := [relations[name] for name in assertion.relations if len(relations[name])]:
            text = _truncate_text(" ".join(assertion.span.text.split()))
            informative = [relation for relation in violated if relation.schema] or violated[:1]
            details = (f"\n  {line}" for relation in informative for line in _describe_violations(relation))
            messages.append(f"{assertion.span}: assertion failed: {text}{''.join(details)}")
    if messages:
        raise DataError(escape_controls("\nerror: ".join(messages), keep_layout=True))


def _describe_violations(relation: OutputRelation) -> Iterator[str]:
    rows = list(range(min(len(relation), _MAX_EXAMPLES)))
    suffixes = [""] * len(rows)
    if relation.shows_probabilities:
        rows = select_most_probable(relation, slice(None), _MAX_EXAMPLES).tolist()
        suffixes = [f" with probability {tag}" for tag in format_tags(relation, rows)]
    if not relation.schema:
        yield from (f"it is false{suffix}" for suffix in suffixes if suffix not in ("", " with probability 1"))
        return
    columns = []
    for index, column in enumerate(relation.schema):
        constants, type_ = relation.decode_cells(index, relation.table.columns[index][rows], enum_names=True)
        texts = constants if column.members else [format_constant(constant, type_) for constant in constants]
        replace_nulls(texts, relation.get_null_mask(index, rows), "null")
        columns.append([f"{column.name} = {_truncate_text(text)}" for text in texts])
    for *cells, suffix in zip(*columns, suffixes, strict=True):
        yield f"counter-example: {', '.join(cells)}{suffix}"
    if len(relation) > len(rows):
        yield f"and {len(relation) - len(rows):,} more"


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."
