"""Private helpers that code outside xFormers has come to use."""

from torch import Tensor


def _get_storage_base(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
