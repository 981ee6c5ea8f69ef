"""Pipes through which the processes of one host share tensors' memory."""

import contextlib
import inspect
import pickle
import socket
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from warploom.distributed._peers import TIMEOUT_S, Group, Peers, check_timeout


@contextlib.contextmanager
def _sharing_by_name() -> Iterator[None]:
    """File descriptors pass only between processes that `multiprocessing` started together."""
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


class IPCPipe:
    """One end of a pipe from `init_ipc`. Handles go through the group's store, in order."""

    def __init__(self, peers: Peers, other: int, store: Any, device: torch.device) -> None:
        self._peers, self._other, self._store, self._device = peers, other, store, device
        self._sent = self._received = 0

    def send(self, tensor: Tensor) -> None:
        """Shares the tensor's memory, without waiting. This process has to outlive its use."""
        if tensor.device != self._device:
            raise ValueError(
                f"IPCPipe.send: the tensor is on {tensor.device}, but needs to be on {self._device}"
            )
        with _sharing_by_name():
            handle = bytes(ForkingPickler.dumps(reduce_tensor(tensor.detach())))
        with self._peers.reporting():
            self._store.set(f"{self._peers.rank}/{self._other}/{self._sent}", handle)
        self._sent += 1

    def recv(self) -> Tensor:
        """The next tensor that the other end sent. Each sees what the other writes to it."""
        key = f"{self._other}/{self._peers.rank}/{self._received}"
        with self._peers.reporting():
            self._store.wait([key], self._peers.timeout)
            handle = self._store.get(key)
            self._store.delete_key(key)
        self._received += 1
        rebuild, arguments = pickle.loads(handle)
        bound = inspect.signature(rebuild).bind(*arguments)
        if rebuild is rebuild_cuda_tensor:  # Mapped for this rank's GPU, not for the sender's.
            bound.arguments["storage_device"] = self._device.index
        tensor: Tensor = rebuild(*bound.args)
        return tensor


def init_ipc(
    group: dist.ProcessGroup | None = None,
    device: torch.device | str = "cuda",
    *,
    timeout_s: float = TIMEOUT_S,
) -> list[IPCPipe | None]:
    """A pipe to each rank, and None for this one. All must call it, from the same host."""
    op = "init_ipc"
    peers = Peers(op, Group.of(op, group).name, check_timeout(op, timeout_s))
    device = torch.empty(0, device=device).device  # With its index.
    if peers.size == 1:
        return [None]
    peers.agree(f"{device.type} on host {socket.gethostname()}")
    store = peers.group.get_group_store()
    store = dist.PrefixStore(f"warploom/ipc/{store.add(f'warploom/ipcs/{peers.rank}', 1)}", store)
    return [
        None if i == peers.rank else IPCPipe(peers, i, store, device) for i in range(peers.size)
    ]
