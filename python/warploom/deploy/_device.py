"""Which device belongs to this process."""

import os

import torch


def default_device() -> torch.device:
    """The GPU that `LOCAL_RANK` or else `SLURM_LOCALID` names, the current one, or the CPU.

    A process that sees only one GPU gets that, since launchers may hide the others.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    name = next((name for name in ("LOCAL_RANK", "SLURM_LOCALID") if os.environ.get(name)), None)
    count = torch.cuda.device_count()
    if name is None or count == 1:
        return torch.device("cuda", torch.cuda.current_device() if count > 1 else 0)
    rank = os.environ[name]
    if not rank.isdecimal() or int(rank) >= count:
        raise ValueError(
            f"default_device: {name} is {rank!r}, but needs to be one of this process's "
            f"{count} GPUs, from 0"
        )
    return torch.device("cuda", int(rank))
