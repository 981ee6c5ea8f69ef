"""What attention in fp8 costs: on random inputs, and in a pretrained model.

It rounds q, k, v and the weights as the Hopper kernel does, but in plain PyTorch, so it needs no
GPU. Its sums are float32.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from scoring import score_with
from torch import Tensor

SCALED_ROWS = 384
TOKENS = 1536


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def in_blocks(x: Tensor) -> Tensor:
    """[batch, heads, rows, size], with a power of two as the scale of each block of rows."""
    blocks = x.split(SCALED_ROWS, 2)
    scales = [(block.abs().amax((2, 3), True) / 448).log2().ceil().exp2() for block in blocks]
    return torch.cat(list(map(to_fp8, blocks, scales)), 2)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, fp8: bool) -> Tensor:
    """Causal."""
    if not fp8:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        )
    q, k, v = (in_blocks(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    hidden = torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1)
    scores = (q * scale) @ k.mT + hidden
    weights = to_fp8((scores - scores.amax(-1, True)).exp(), 1 / 64)
    return weights @ v / weights.sum(-1, True)


def log_probabilities(model: Any, tokens: Tensor, fp8: bool) -> Tensor:
    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return attend(q, k, v, scale, fp8).transpose(1, 2)

    return score_with(attention, model, tokens)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    q, k, v = torch.randn(3, 1, 4, TOKENS, 128, generator=torch.Generator().manual_seed(0))
    exact, found = (attend(q, k, v, 128**-0.5, fp8) for fp8 in (False, True))
    print(f"Error on noise: {(found - exact).norm() / exact.norm():.1%}")

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = topics["types"][: 8 * TOKENS]  # A page of Python's language reference.
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS])
    exact, found = (log_probabilities(model, tokens, fp8) for fp8 in (False, True))
    before, after = (torch.nn.functional.nll_loss(x, tokens[1:]).exp() for x in (exact, found))
    print(f"Perplexity on {len(tokens)} tokens: {before:.2f} in float32, {after:.2f} in fp8")
    print(f"Same top token: {(found.argmax(-1) == exact.argmax(-1)).float().mean():.1%}")


if __name__ == "__main__":
    main()
