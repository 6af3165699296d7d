"""Arrays of two bytes a value. They are widened for arithmetic and narrowed after it, as on a GPU.

NumPy has no bfloat16, and CuPy's has gaps. So such an array is kept as its bits, in a uint16.
"""

from typing import Any

from labkit.device import Array, bfloat16, has_values

BFLOAT16_BITS = "uint16"


def stored_as(dtype: Any) -> Any:
    """The dtype of the arrays that hold values of this one."""
    return BFLOAT16_BITS if dtype == "bfloat16" else dtype


def wide(x: Array) -> Array:
    """`x` in float32 if it is in half precision; otherwise `x` itself."""
    if x.dtype.itemsize != 2:
        return x
    if x.dtype == BFLOAT16_BITS and has_values(x):
        x = x.view(bfloat16())
    return x.astype("float32")


def narrow(x: Array, stored: Any) -> Array:
    """`x` rounded to a dtype from `stored_as`; itself if it has that already.

    >>> import numpy as np
    >>> wide(narrow(np.float32([1.001, 300.7]), stored_as("bfloat16")))
    array([  1., 300.], dtype=float32)
    """
    if x.dtype == stored:
        return x
    if stored == BFLOAT16_BITS and has_values(x):
        return x.astype(bfloat16()).view(stored)
    return x.astype(stored)
