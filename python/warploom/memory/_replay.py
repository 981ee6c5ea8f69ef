"""The eager forward pass that keeps results, and the recomputation that uses them.

PyTorch's own pair raises if a kept result is changed in place, or is needed by a second backward
pass. Here the first is copied in time, and whatever is stale or gone is simply recomputed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warploom.memory._dispatch import (
    Dispatch,
    Interceptor,
    is_declared_view,
    storage_id,
    tensors_in,
)
from warploom.memory._policy import Chooser, Occurrences


def _alias(tensor: Tensor) -> Tensor:
    # Beneath autograd, an alias shares the version counter only with this key switched on.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


class _Kept:
    def __init__(self, result: Any) -> None:
        is_single = isinstance(result, Tensor)
        self.result = _alias(result) if is_single else tree_map_only(Tensor, _alias, result)
        self._versions = [(x, x._version) for x in tensors_in(self.result)]

    def watch(self, view: Tensor) -> None:
        """Some views count their versions apart, like the one that ends a batched `matmul`."""
        self._versions.append((_alias(view), view._version))

    def is_intact(self) -> bool:
        return all(x._version == version for x, version in self._versions)

    def copy_out_of(self, storage: int) -> None:
        if self.is_intact():
            self._versions = [pair for pair in self._versions if storage_id(pair[0]) != storage]
            self.result = tree_map_only(
                Tensor, lambda x: x.clone() if storage_id(x) == storage else x, self.result
            )


class Keep(Interceptor):
    def __init__(self, chooser: Chooser) -> None:
        super().__init__()
        self.kept: dict[tuple[Any, int], _Kept] = {}  # By operator and occurrence.
        self._chooser, self._occurrences = chooser, Occurrences()
        self._by_storage: dict[int, _Kept] = {}

    def __exit__(self, *exception: Any) -> None:
        self._by_storage.clear()
        super().__exit__(*exception)

    def ignores(self, op: Any) -> bool:
        return is_declared_view(op)

    def intercept(self, call: Dispatch) -> Any:
        for storage in map(storage_id, call.written()):
            if storage in self._by_storage:
                self._by_storage.pop(storage).copy_out_of(storage)
        occurrence = self._occurrences.next(call.op)
        result = call.run()
        outputs = tensors_in(result)
        for output in outputs if self._by_storage else ():
            if viewed := self._by_storage.get(storage_id(output)):
                viewed.watch(output)
        if self._chooser.keeps(call, occurrence) and not call.is_view(result):
            kept = self.kept[call.op, occurrence] = _Kept(result)
            self._by_storage.update({storage_id(x): kept for x in outputs})
        return result


class Replay(Interceptor):
    def __init__(self, forward: Keep) -> None:
        super().__init__()
        self._kept, self._occurrences = forward.kept, Occurrences()

    def __enter__(self) -> Any:
        self._operators = {op for op, _ in self._kept}
        return super().__enter__()

    def ignores(self, op: Any) -> bool:
        return op not in self._operators

    def __exit__(self, *exception: Any) -> None:
        self._kept.clear()  # A recomputation stops early, once autograd has all that it needs.
        super().__exit__(*exception)

    def intercept(self, call: Dispatch) -> Any:
        kept = self._kept.pop((call.op, self._occurrences.next(call.op)), None)
        return kept.result if kept is not None and kept.is_intact() else call.run()
