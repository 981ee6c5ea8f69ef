"""The product of two matrices that are given as lists of lists of tiles."""

from torch import Tensor

import warploom as wl


def tiled_matmul(a: list[list[Tensor]], b: list[list[Tensor]]) -> list[list[Tensor]]:
    """`out[m][n]` is the sum over k of `a[m][k] @ b[k][n]`."""
    try:
        return wl.tiled_matmul(a, b)
    except ValueError as error:
        raise AssertionError(str(error)) from None
