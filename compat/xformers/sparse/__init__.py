"""xFormers' names for the sparse tensors of `warploom.sparse`."""

from xformers.sparse.blocksparse_tensor import BlockSparseTensor
from xformers.sparse.csr_tensor import SparseCSRTensor

__all__ = ["BlockSparseTensor", "SparseCSRTensor"]
