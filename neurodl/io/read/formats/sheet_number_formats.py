"""Applies spreadsheet number formats, to get the text that a sheet displays for a number."""

import io
import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import batched

# A value, and a format code or the id of a built-in format.
type FormattedNumber = tuple[float, str | int]

_BATCH_SIZE = 20_000


def format_numbers(values: Mapping[int, float], codes: Mapping[int, str | int]) -> dict[int, str]:
    """Return the text of each of `values` under the format with the same key in `codes`, if it is lossless."""
    numbers = {key: (values[key], code) for key, code in codes.items() if key in values}
    texts, remaining = {}, []
    for number in set(numbers.values()):
        value, code = number
        if isinstance(code, str) and not code.strip("0") and value >= 0 and value.is_integer():
            texts[number] = str(int(value)).zfill(len(code))
        else:
            remaining.append(number)
    for batch in batched(remaining, _BATCH_SIZE, strict=False):
        for number, text in zip(batch, _render_numbers(batch), strict=True):
            if is_lossless(number[0], text):
                texts[number] = text
    return {key: texts[number] for key, number in numbers.items() if number in texts}


def _render_numbers(numbers: Iterable[FormattedNumber]) -> list[str]:
    """anydoc implements number formats, but applies them only to a whole workbook, so this builds one."""
    import anydoc
    import xlsxwriter

    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True}) as workbook:
        sheet, get_format = workbook.add_worksheet(), cache(lambda code: workbook.add_format({"num_format": code}))
        for row, (value, code) in enumerate(numbers):
            # anydoc would drop a row or a column that displays nothing.
            sheet.write_number(row, 0, 0)
            sheet.write_number(row, 1, value, get_format(code))
            sheet.write_number(row, 2, 0)
    table = next(block.table for block in anydoc.to_document(file.getvalue(), "xlsx").blocks if block.table)
    return [
        "".join(inline.text or "" for block in row[1].cell.blocks for inline in block.content or ()).strip()
        for row in table.grid
        if row[1].cell
    ]


def is_lossless(value: float, text: str) -> bool:
    """Whether `text` shows the sign and every digit of `value`."""
    # A spreadsheet shows 15 significant digits, and any further ones of a fraction are rounding error.
    exact_text = str(int(value)) if value.is_integer() else f"{value:.14e}".partition("e")[0]
    digits = re.sub(r"\D", "", exact_text).strip("0") or "0"
    return digits in re.sub(r"\D", "", text) and (value >= 0 or any(sign in text for sign in "-−("))
