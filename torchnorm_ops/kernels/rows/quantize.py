"""Scaling values and rounding them to float8_e4m3fn, with the same bytes on every GPU."""

import triton
import triton.language as tl

from ...meta import float8 as meta
from ..common.tile import RUNS_PTX

LARGEST = tl.constexpr(meta.LARGEST)
LEAST_SCALE = tl.constexpr(meta.LEAST_SCALE)
FLOAT32_EXPONENT = tl.constexpr(0x7F800000)  # as bits, which are also those of infinity
FLOAT32_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def magnitude_bits(values):
    """They are ordered as the magnitudes, with NaN above infinity. A maximum of floats would drop NaN."""
    return tl.abs(values).to(tl.int32, bitcast=True)


@triton.jit
def scale_of(largest_bits, POWER_OF_TWO: tl.constexpr):
    scale = tl.div_rn(largest_bits.to(tl.float32, bitcast=True), LARGEST)
    scale = tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale)
    if POWER_OF_TWO:  # any bit of the mantissa carries into the exponent
        bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & FLOAT32_EXPONENT
        scale = tl.where(largest_bits < FLOAT32_EXPONENT, bits.to(tl.float32, bitcast=True), scale)
    return scale


@triton.jit
def scaled_down(values, scale):
    """The correctly rounded quotient. Many lie on a tie of float8, where the last bit decides."""
    if RUNS_PTX:  # Markstein's correction takes a third of the instructions of a division for each value
        inverse = tl.div_rn(1.0, scale)
        rough = values * inverse
        # The signs keep that of a zero, and the minimum keeps 0·∞ out.
        excess = tl.fma(rough, tl.minimum(scale, FLOAT32_LARGEST), values * -1.0)
        quotient = tl.fma(excess, inverse * -1.0, rough)
    else:  # the interpreter's `fma` rounds twice
        quotient = tl.div_rn(values, scale)
    return quotient


@triton.jit
def float8_bytes(values):
    """Of NaN, or of values that round to at most LARGEST."""
    # Biased as in float32. The subnormals have the spacing of the least exponent, −6.
    exponent = tl.maximum(magnitude_bits(values) >> 23, 127 - 6)
    # The last bit of this power of two is worth one step of float8, so the sum rounds to even steps.
    power = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    steps = (tl.abs(values) + power).to(tl.int32, bitcast=True) & 31
    magnitude = tl.where(values == values, (exponent - (127 - 6)) * 8 + steps, 0x7F)
    return (magnitude | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def store_float8(
    pointer, row, column, mask, WIDTH: tl.constexpr, values, NATIVE: tl.constexpr, VECTOR: tl.constexpr
):
    """`pointer` is to bytes where Triton has no float8. A thread holds VECTOR neighbouring values."""
    if NATIVE:
        q = values.to(pointer.dtype.element_ty)
    else:
        q = float8_bytes(values).to(pointer.dtype.element_ty, bitcast=True)
    # Vectors of 16 would have to be gathered from several threads.
    tl.store(pointer + tl.max_contiguous(row * WIDTH + column, (1, VECTOR)), q, mask)
