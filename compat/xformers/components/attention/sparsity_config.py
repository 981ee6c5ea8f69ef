"""DeepSpeed's block layouts, as int64 [heads, blocks, blocks]."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.patterns import block_layout


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_direction(attention: str, horizontal_global_attention: bool = False) -> None:
    if attention not in ("unidirectional", "bidirectional"):
        raise NotImplementedError(
            f"attention is {attention!r}, but needs to be 'unidirectional' or 'bidirectional'"
        )
    is_possible = attention == "bidirectional" or not horizontal_global_attention
    _require(is_possible, "horizontal_global_attention needs bidirectional attention")


def _spans(starts: Sequence[int], ends: Sequence[int] | None) -> list[range]:
    ends = [start + 1 for start in starts] if ends is None else ends
    _require(len(starts) == len(ends), "global_block_indices need as many end indices")
    spans = list(map(range, starts, ends))
    _require(all(spans), "each of global_block_end_indices needs to be above its start")
    return spans


def _add_random(layout: Tensor, count: int, *, causal: bool = False) -> Tensor:
    """By Python's generator: no state dict holds a layout, so its seed has to bring it back."""
    _require(count <= len(layout), f"num_random_blocks is {count}, but a row has {len(layout)}")
    for row in range(len(layout)):
        choices = range(row + 1 if causal else len(layout))
        layout[row, random.sample(choices, min(count, len(choices)))] = True
    return layout


def _windows_and_spans(
    config: "FixedSparsityConfig | VariableSparsityConfig", layout: Tensor, spans: Sequence[range]
) -> Tensor:
    is_causal = config.attention == "unidirectional"
    layout = layout.tril() if is_causal else layout
    for span in spans:
        layout[span.start if is_causal else 0 :, span.start : span.stop] = True
        if config.horizontal_global_attention:
            layout[span.start : span.stop] = True
    return layout


def _band(
    config: "BigBirdSparsityConfig | BSLongformerSparsityConfig", blocks: int, marked: Sequence[int]
) -> Tensor:
    width = config.num_sliding_window_blocks
    _require(width <= blocks, f"num_sliding_window_blocks is {width}, but a row has {blocks}")
    layout = block_layout(blocks, radius=width // 2, global_blocks=marked)
    return layout.tril() if config.attention == "unidirectional" else layout


@dataclass
class SparsityConfig:
    num_heads: int
    block_size: int = 16
    different_layout_per_head: bool = False

    @property
    def num_layout_heads(self) -> int:
        return self.num_heads if self.different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        blocks, rest = divmod(seq_len, self.block_size)
        _require(not rest, f"seq_len is {seq_len}, but needs to be a multiple of {self.block_size}")
        return torch.zeros(self.num_heads, blocks, blocks, dtype=torch.int64)

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        layout[self.num_layout_heads :] = layout[0]
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            layout[head] = self._layout_of(head, layout.shape[1])
        return self.check_and_propagate_first_head_layout(layout)

    def _layout_of(self, head: int, blocks: int) -> Tensor:
        raise NotImplementedError


class DenseSparsityConfig(SparsityConfig):
    def _layout_of(self, head: int, blocks: int) -> Tensor:
        return torch.ones(blocks, blocks)


@dataclass
class FixedSparsityConfig(SparsityConfig):
    """Equal windows, whose last blocks are seen by all. Further patterns take the ones before."""

    num_local_blocks: int = 4
    num_global_blocks: int = 1
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False
    num_different_global_patterns: int = 1

    def __post_init__(self) -> None:
        choices, rest = divmod(self.num_local_blocks, self.num_global_blocks)
        _require(not rest, "num_global_blocks needs to divide num_local_blocks")
        _check_direction(self.attention, self.horizontal_global_attention)
        most = choices if self.different_layout_per_head else 1
        patterns = self.num_different_global_patterns
        _require(
            patterns <= most, f"num_different_global_patterns is {patterns}, but at most {most} fit"
        )

    def _layout_of(self, head: int, blocks: int) -> Tensor:
        window, width = self.num_local_blocks, self.num_global_blocks
        offset = window - (1 + head % self.num_different_global_patterns) * width
        starts = (max(min(first + offset, blocks - width), 0) for first in range(0, blocks, window))
        spans = [range(start, start + width) for start in starts]
        return _windows_and_spans(self, block_layout(blocks, windows=[window]), spans)


@dataclass
class VariableSparsityConfig(SparsityConfig):
    num_random_blocks: int = 0
    local_window_blocks: Sequence[int] = (4,)
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"
    horizontal_global_attention: bool = False

    def __post_init__(self) -> None:
        _spans(self.global_block_indices, self.global_block_end_indices)
        _check_direction(self.attention, self.horizontal_global_attention)

    def _layout_of(self, head: int, blocks: int) -> Tensor:
        spans = _spans(self.global_block_indices, self.global_block_end_indices)
        windows = block_layout(blocks, windows=self.local_window_blocks)
        return _add_random(_windows_and_spans(self, windows, spans), self.num_random_blocks)


@dataclass
class BigBirdSparsityConfig(SparsityConfig):
    num_random_blocks: int = 1
    num_sliding_window_blocks: int = 3
    num_global_blocks: int = 1
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        _check_direction(self.attention)

    def _layout_of(self, head: int, blocks: int) -> Tensor:
        count = self.num_global_blocks
        _require(count <= blocks, f"num_global_blocks is {count}, but a row has {blocks}")
        is_causal = self.attention == "unidirectional"
        return _add_random(
            _band(self, blocks, range(count)), self.num_random_blocks, causal=is_causal
        )


@dataclass
class BSLongformerSparsityConfig(SparsityConfig):
    num_sliding_window_blocks: int = 3
    global_block_indices: Sequence[int] = (0,)
    global_block_end_indices: Sequence[int] | None = None
    attention: str = "bidirectional"

    def __post_init__(self) -> None:
        _spans(self.global_block_indices, self.global_block_end_indices)
        _check_direction(self.attention)

    def _layout_of(self, head: int, blocks: int) -> Tensor:
        spans = _spans(self.global_block_indices, self.global_block_end_indices)
        return _band(self, blocks, [block for span in spans for block in span])
