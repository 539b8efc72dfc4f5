"""The last step of type inference: applies the deferred comparisons, the inputs' types and the default types."""

from neurodl.compiler.checks.resolve.hir import HirConstant, HirOperation
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.inference import TypeInference, TypeVariable
from neurodl.library.builtins import CAST
from neurodl.values.types import BITS, FLOATS, INTEGERS, NUMBERS, Type


def finalize_types(symbols: SymbolTable) -> None:
    """Resolve every remaining choice, so that the `type` of each type variable is final."""
    inference = symbols.inference
    inference.propagate_constraints()
    has_mean = {node: any(inference.is_mean(arg.type_var) for arg in node.args) for node in symbols.comparisons}
    _infer_comparisons([node for node in has_mean if not has_mean[node]], inference)
    hints: list[tuple[TypeVariable, Type]] = []
    for relation in symbols.relations.values():
        input_types = symbols.inputs.get(relation.name) or ()
        if relation.type_vars is None:
            relation.type_vars = [TypeVariable() for _ in input_types]
        columns = relation.type_vars
        relation.untyped_columns = tuple(index for index, column in enumerate(columns) if len(column.types) > 1)
        hints += [(column, type_) for column, type_ in zip(columns, input_types, strict=False) if type_]
    for column, type_ in sorted(hints, key=lambda hint: _get_hint_rank(hint[1])):
        inference.restrict_types(column, frozenset({type_}), None)
        inference.propagate_constraints()
    _infer_comparisons([node for node in has_mean if has_mean[node] and not _cast_to_mean(node, inference)], inference)
    inference.apply_defaults()


def _get_hint_rank(type_: Type) -> tuple[int, ...]:
    """Order conflicting input types: non-numeric first, then floats, then integers from the widest.

    i64 comes last, because it is also the hint for integers that have no type of their own.
    """
    return type_ in NUMBERS, type_ not in FLOATS, type_ is Type.I64, -BITS.get(type_, 0)


def _cast_to_mean(comparison: HirOperation, inference: TypeInference) -> bool:
    """Cast an integer operand to the type of the mean that it is compared with. Return whether there is one."""
    for index, arg in enumerate(comparison.args):
        mean = comparison.args[1 - index].type_var
        is_integer = arg.type_var.type in INTEGERS and not inference.is_mean(arg.type_var)
        if is_integer and not isinstance(arg, HirConstant) and inference.is_mean(mean):
            inference.restrict_types(arg.type_var, NUMBERS, comparison.span)
            comparison.args[index] = HirOperation(CAST, [arg], mean, comparison.span)
            return True
    return False


def _infer_comparisons(comparisons: list[HirOperation], inference: TypeInference) -> None:
    for comparison in comparisons:
        assert comparison.function
        inference.infer_call(comparison.function, [arg.type_var for arg in comparison.args], comparison.span)
    inference.propagate_constraints()
