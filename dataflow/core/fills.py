"""The values that padding is filled with."""

from typing import Any

import numpy as np


def checked_fill(fill: Any, dtype: np.dtype[Any], what: str) -> Any:
    """Returns `fill`, unless integers of `dtype` would hold another value, such as 255 for -1."""
    if dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            if (np.asarray(fill).astype(dtype) != fill).any():
                raise ValueError(
                    f"Cannot fill {what} with {fill!r}, which does not fit in {dtype}. Choose "
                    "another value, or convert the field with MapData."
                )
    return fill
