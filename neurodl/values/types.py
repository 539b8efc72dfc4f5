"""The built-in types, their groups (such as `INTEGERS`) and their ranges."""

from enum import Enum


class Type(Enum):
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    I128 = "i128"
    ISIZE = "isize"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    U128 = "u128"
    USIZE = "usize"
    F32 = "f32"
    F64 = "f64"
    CHAR = "char"
    BOOL = "bool"
    STRING = "String"
    SYMBOL = "Symbol"
    DATETIME = "DateTime"
    DURATION = "Duration"
    ENTITY = "Entity"
    TENSOR = "Tensor"

    # `Enum.__hash__` is written in Python, and types are dictionary keys on every evaluation step.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value


_SIGNED_BITS = {Type.I8: 8, Type.I16: 16, Type.I32: 32, Type.I64: 64, Type.ISIZE: 64, Type.I128: 128}
_UNSIGNED_BITS = {Type.U8: 8, Type.U16: 16, Type.U32: 32, Type.U64: 64, Type.USIZE: 64, Type.U128: 128}
BITS = _SIGNED_BITS | _UNSIGNED_BITS

SIGNED = frozenset(_SIGNED_BITS)
UNSIGNED = frozenset(_UNSIGNED_BITS)
INTEGERS = SIGNED | UNSIGNED
FLOATS = frozenset({Type.F32, Type.F64})
NUMBERS = INTEGERS | FLOATS
TEXTS = frozenset({Type.STRING, Type.SYMBOL, Type.CHAR})
ANY = frozenset(Type)

SECOND = 10**9
DAY = 86_400 * SECOND
# Far above any fixed time, so that adding and scaling Durations is ordinary integer arithmetic.
MONTH = 2**128
# The length of a month in comparisons: a twelfth of 365.2425 days.
MEAN_MONTH = 2_629_746 * SECOND

# The lowest and highest constant of each type that is held as an integer. DateTimes span the years 1 to 9999.
RANGES: dict[Type, tuple[int, int]] = {
    **{type_: (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for type_, bits in _SIGNED_BITS.items()},
    **{type_: (0, 2**bits - 1) for type_, bits in _UNSIGNED_BITS.items()},
    Type.ENTITY: (0, 2**64 - 1),
    Type.DATETIME: (-719_162 * DAY, 2_932_897 * DAY - 1),
    Type.DURATION: (-(2**31) * MONTH, 2**31 * MONTH),
}
