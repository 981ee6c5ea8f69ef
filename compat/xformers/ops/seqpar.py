"""The differentiable products of sequence parallelism."""

from warploom.distributed import sequence_parallel_leading_matmul, sequence_parallel_trailing_matmul

__all__ = ["sequence_parallel_leading_matmul", "sequence_parallel_trailing_matmul"]
