"""Linear layers whose weights are spread over ranks."""

from warploom.distributed import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]
