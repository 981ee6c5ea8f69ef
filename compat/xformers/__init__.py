"""xFormers' names over warploom's kernels."""

# ruff: noqa: F401 - this module gathers names

from xformers import _cpp_lib, ops, version

# The function hides its module, which `from xformers.checkpoint import ...` still finds.
from xformers.checkpoint import (
    checkpoint,
    get_optimal_checkpoint_policy,
    list_operators,
    selective_checkpoint_wrapper,
)

__version__ = version.__version__

_has_cpp_library = True


def _is_triton_available() -> bool:
    """Callers ask this to learn whether xFormers' own Triton kernels exist."""
    return False
