"""Compiler errors and warnings: their catalogue, their rendering, and the report that collects them."""

from neurodl.diagnostics.diagnostic import CompileError, Diagnostic
from neurodl.diagnostics.report import DiagnosticReport

__all__ = ["CompileError", "Diagnostic", "DiagnosticReport"]
