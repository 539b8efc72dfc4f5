"""The types of the language, and the three representations of a value.

constant  One Python object: `int`, `float`, `bool`, `str` (for String, Symbol and char) or `Tensor`. A DateTime is
          nanoseconds since 1970 UTC, a Duration is `months * MONTH + nanoseconds`, and an Entity is its 64-bit id.
encoded   A column as relations store it: an int32 or int64 array whose elements are equal only for equal values.
          Text and tensors are codes in the `ValueDictionary`.
values    A column as expressions compute on it. Integers (also DateTime, Duration and Entity) are int64, or uint64
          or an object array if int64 is too small. Floats are float32 or float64. Text and tensors stay codes.
"""
