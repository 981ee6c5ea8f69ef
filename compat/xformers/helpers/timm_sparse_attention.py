"""timm's attention layer, under a fixed mask."""

from typing import Any

from torch import Tensor, nn

from xformers.components.attention.core import scaled_dot_product_attention


class TimmSparseAttention(nn.Module):
    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        attn_mask: Any = None,
    ) -> None:
        super().__init__()
        self.num_heads, self.attn_mask = num_heads, attn_mask
        self.qkv, self.attn_drop = nn.Linear(dim, 3 * dim, qkv_bias), nn.Dropout(attn_drop)
        self.proj, self.proj_drop = nn.Linear(dim, dim), nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).transpose(1, 3).unbind(2)
        out = scaled_dot_product_attention(q, k, v, self.attn_mask, self.attn_drop)
        return self.proj_drop(self.proj(out.transpose(1, 2).flatten(2)))
