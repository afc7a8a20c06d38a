"""The grids of weight patterns that GGUF's IQ1, IQ2 and IQ3 types index."""

from functools import cache

import numpy as np
from numpy.typing import NDArray


@cache
def grid_of(dtype: str) -> NDArray[np.uint8] | None:
    """As the kernels want it: each value is replaced by its rank. None for a type that has no grid."""
    if not dtype.startswith(("IQ1", "IQ2", "IQ3")):
        return None
    from gguf import quants

    kind = getattr(quants, "IQ1_S" if dtype == "IQ1_M" else dtype)
    kind.init_grid()
    return np.unique(kind.grid, return_inverse=True)[1].astype(np.uint8).ravel()
