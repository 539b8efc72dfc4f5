"""Rounding to decimal places: to the nearest with halves away from zero if `to_nearest`, or else toward zero."""

import numpy as np

from neurodl.library.builtins.kernels import arithmetic

# Every integer of at most 128 bits rounds to 0 at this many digits before the decimal point.
_MAX_INTEGER_DIGITS = 40
# A float of this magnitude has no fraction.
_MIN_INTEGRAL_FLOAT = 2.0**52


def round_integers(values: np.ndarray, digits: np.ndarray, to_nearest: bool) -> np.ndarray:
    exponents = np.clip(-digits, 0, _MAX_INTEGER_DIGITS).astype(np.int64)
    units = arithmetic.narrow_to_int64(10 ** exponents.astype(object))
    remainders = arithmetic.compute_remainders(values, units)[0]
    truncated = arithmetic.subtract_integers(values, remainders)
    if not to_nearest:
        return truncated
    carries = arithmetic.divide_integers(arithmetic.add_integers(remainders, remainders), units)[0]
    return arithmetic.add_integers(truncated, arithmetic.multiply_integers(carries, units))


def round_floats(values: np.ndarray, digits: np.ndarray, to_nearest: bool) -> np.ndarray:
    # Negative powers of 10 are inexact, so negative `digits` divide by a positive power.
    factors, divisors = 10.0 ** np.maximum(digits, 0), 10.0 ** np.maximum(-digits, 0)
    magnitudes = np.abs(values, dtype=np.float64)
    scaled = magnitudes * factors / divisors
    results = np.floor(scaled)
    if to_nearest:
        fractions = scaled - results
        results += fractions >= 0.5
        # A product that was rounded up to a half is no tie.
        ties = (fractions == 0.5).nonzero()[0]
        operands = (operand[ties] for operand in np.broadcast_arrays(magnitudes, factors))
        results[ties] -= _compute_product_error(*operands) < 0
    np.multiply(results, divisors, out=results, where=np.isfinite(divisors))
    results /= factors
    results = np.copysign(results, values, out=results).astype(values.dtype, copy=False)
    return np.where((scaled < _MIN_INTEGRAL_FLOAT) & np.isfinite(results), results, values)


def _compute_product_error(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the exact product minus the rounded one, by Dekker's splitting into halves of 26 bits."""
    left_high, right_high = ((scaled := value * (2**27 + 1)) - (scaled - value) for value in (left, right))
    left_low, right_low = left - left_high, right - right_high
    return left_high * right_high - left * right + left_high * right_low + left_low * right_high + left_low * right_low
