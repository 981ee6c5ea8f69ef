"""Adding to chosen rows, and gathering them."""

from torch import Tensor

import warploom as wl
from warploom import index_select_cat

__all__ = ["index_select_cat", "scaled_index_add"]


def scaled_index_add(
    input: Tensor,
    index: Tensor,
    source: Tensor,
    scaling: Tensor | None = None,
    alpha: float = 1.0,
) -> Tensor:
    """Does `input[index] += alpha * scaling * source` in place, and returns `input`."""
    return wl.scaled_index_add(input, index, source, scaling, alpha=alpha)
