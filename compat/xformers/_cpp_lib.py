"""Callers probe xFormers' extension through this module."""

import importlib


def _register_extensions() -> None:
    """Loads the C++ library and defines the names in `torch.ops`, if that is not yet done."""
    importlib.import_module("xformers.ops.fmha._torch_ops")
