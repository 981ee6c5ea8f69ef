"""xFormers' names over warploom's kernels."""

# ruff: noqa: F401 - this module gathers names

from xformers import _cpp_lib, ops, version

__version__ = version.__version__

_has_cpp_library = True


def _is_triton_available() -> bool:
    """Callers ask this to learn whether xFormers' own Triton kernels exist."""
    return False
