"""Descriptions of calls over a cache, which may be quantised or latent."""

import dataclasses
import math

import torch

import warploom as wl
from harness.cases import Case


@dataclasses.dataclass(frozen=True)
class Decoding(Case):
    queries: int | tuple = 1
    keys: int | tuple = 300
    heads: int = 8
    kv_heads: int | None = 2
    head_size: int = 128
    key_layout: str = "paged"
    right: int | None = 0
    backward: bool = False
    kind: str | None = None  # "fp8", "int8" or "int4"
    group_size: int | None = None
    # rows    a tensor of their own
    # heads   one set for each head, with stride 0 along batch and keys
    # inline  ahead of each row's codes, which are then aligned to only 4 bytes
    scales: str = "rows"
    latent: bool = False  # v is the first `value_size` columns of k.

    def inputs(self):
        inputs = super().inputs()
        if self.kind:
            inputs.k, inputs.k_scales = self.quantized(inputs.k, self.seed)
            inputs.v, inputs.v_scales = self.quantized(inputs.v, self.seed + 1)
        return inputs

    def quantized(self, x, seed):
        """Groups differ in spread and mean, so that a wrong scale or shift shows."""
        generator = torch.Generator().manual_seed(seed)
        groups = x.shape[3] // (self.group_size or x.shape[3])
        spread, shift = torch.rand(2, *x.shape[:3], groups, generator=generator)
        cache = wl.QuantizedKV.quantize(x, self.kind, self.group_size)
        scale, centre = cache.scales.float().unbind(-1)
        scales = torch.stack([scale * (0.5 + spread), centre + shift - 0.5], -1).half()
        unused = x[..., 0].isnan()
        cache.codes.view(torch.uint8)[unused] = 0x7F  # NaN in fp8.
        if self.scales == "heads":
            return cache.codes, scales[~unused.any(2)][0].expand_as(scales).contiguous()
        return cache.codes, scales.masked_fill(unused[..., None, None], math.nan)

    def finish(self, inputs):
        if self.kind:
            inputs.k, inputs.k_scales = self.arranged(inputs.k, inputs.k_scales)
            inputs.v, inputs.v_scales = self.arranged(inputs.v, inputs.v_scales)
        if self.latent:
            inputs.v = inputs.k[..., : inputs.v.shape[3]]
        if self.latent and self.kind:
            inputs.v_scales = inputs.k_scales[..., : inputs.v_scales.shape[3], :]
        return inputs

    def arranged(self, codes, scales):
        if self.scales == "heads":
            return codes, scales[:1, :1].clone().expand_as(scales)
        if self.scales == "inline":
            head = scales.flatten(3).view(torch.uint8)
            rows = torch.cat([head, codes.view(torch.uint8)], 3)
            head, tail = rows.split([head.shape[3], codes.shape[3]], 3)
            return tail.view(codes.dtype), head.view(torch.float16).unflatten(3, (-1, 2))
        return codes, scales
