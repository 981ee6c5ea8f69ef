"""For tests of layers that want a process group."""

import torch
from torch import distributed


def init_torch_distributed_local() -> None:
    """Starts a group of this process alone, unless there is one."""
    if not distributed.is_initialized():
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
