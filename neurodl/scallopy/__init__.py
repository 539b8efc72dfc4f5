"""Scallop's Python API on neurodl: `import neurodl.scallopy as scallopy`."""

from builtins import bool as bool
from typing import TYPE_CHECKING

from neurodl.api.data.legacy_pickles import register_aliases as _register_aliases
from neurodl.scallopy.context import Context as Context
from neurodl.scallopy.extensions.attributes import foreign_attribute as foreign_attribute
from neurodl.scallopy.extensions.functions import Facts as Facts
from neurodl.scallopy.extensions.functions import foreign_function as foreign_function
from neurodl.scallopy.extensions.functions import foreign_predicate as foreign_predicate
from neurodl.scallopy.input_mapping import InputMapping as InputMapping
from neurodl.scallopy.program.codegen import CSVFileOptions as CSVFileOptions
from neurodl.scallopy.provenance import ScallopProvenance as ScallopProvenance
from neurodl.scallopy.types import TYPE_FAMILIES, create_generic
from neurodl.values.types import Type

if TYPE_CHECKING:
    from neurodl.scallopy.module import Module as Module

    ScallopForwardFunction = Module

ScallopContext = Context
Provenance = ScallopProvenance
Map = InputMapping
Generator = Facts
Generic = ScallopGenericTypeParameter = create_generic

i8, i16, i32, i64, i128, isize = Type.I8, Type.I16, Type.I32, Type.I64, Type.I128, Type.ISIZE
u8, u16, u32, u64, u128, usize = Type.U8, Type.U16, Type.U32, Type.U64, Type.U128, Type.USIZE
f32, f64, char, Symbol = Type.F32, Type.F64, Type.CHAR, Type.SYMBOL
String = string = Type.STRING
DateTime, Duration, Entity, Tensor = Type.DATETIME, Type.DURATION, Type.ENTITY, Type.TENSOR
Any, Number, Integer, SignedInteger, UnsignedInteger, Float = TYPE_FAMILIES.values()

_register_aliases(
    {
        "scallopy.attributes.ForeignAttribute": "scallopy.extensions.attributes.ForeignAttribute",
        "scallopy.facts.Rows": "scallopy.facts.TaggedRows",
        "scallopy.foreign._function": "scallopy.extensions.functions._build_function",
        "scallopy.foreign._predicate": "scallopy.extensions.functions._build_predicate",
        "scallopy.mapping.InputMapping": "scallopy.input_mapping.InputMapping",
        "scallopy.runs.Settings": "scallopy.evaluation.ContextSettings",
        "scallopy.sources.Sources": "scallopy.program.sources.ContextSources",
    }
)

if not TYPE_CHECKING:
    _LAZY_NAMES = ("Module", "ScallopForwardFunction")
    __all__ = [name for name in (*globals(), *_LAZY_NAMES) if not name.startswith("_")]

    def __getattr__(name: str) -> object:
        # Imported on first use, because it imports torch.
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from neurodl.scallopy.module import Module

        return Module
