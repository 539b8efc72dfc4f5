"""Converts a literal to a constant of its inferred type, with a range check."""

from typing import Any

import numpy as np

from neurodl.compiler.syntax.tree import Literal
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.errors import Span
from neurodl.values.types import ANY, FLOATS, RANGES, Type

# The smallest magnitude that rounds to infinity.
_FLOAT_LIMITS = {Type.F32: 2**128 - 2**103, Type.F64: 2**1024 - 2**970}
_I32_HINT = "an integer is an `i32` unless a declaration says otherwise, as in `type size(i64)`"


def convert_literal(literal: Literal, type_: Type, report: DiagnosticReport) -> Any:
    """Return the value as a constant of `type_`. After an error, return it unchanged."""
    value = literal.value
    if type_ not in literal.allowed_types or value is None:
        return value
    if type_ in FLOATS:
        if abs(value) < _FLOAT_LIMITS[type_]:
            return float(np.float32(float(value)) if type_ is Type.F32 else value)
        report.add(codes.OUT_OF_RANGE, literal.span, type=f"`{type_}`")
    elif (bounds := RANGES.get(type_)) and not bounds[0] <= value <= bounds[1]:
        notes, hint = [f"`{type_}` holds {bounds[0]} to {bounds[1]}"], _I32_HINT if type_ is Type.I32 else None
        report.add(codes.OUT_OF_RANGE, literal.span, type=f"`{type_}`", notes=notes, hint=hint)
    return value


def create_error_literal(span: Span) -> Literal:
    """Return a placeholder for an invalid value. It allows every type, so it causes no further errors."""
    return Literal(span, None, ANY)
