"""What each quantised cache costs: on random inputs, and in a pretrained model."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from scoring import score_with
from torch import Tensor

import warploom as wl

CACHES: list[tuple[Any, int | None]] = [
    ("int8", None),
    ("fp8", None),
    ("int4", 16),
    ("int4", 32),
    ("int4", None),
]
TOKENS = 512


def attend(q: Tensor, k: Tensor, v: Tensor, cache: Any, **options: Any) -> Tensor:
    stored = [wl.QuantizedKV.quantize(x, *cache) if cache else x for x in (k, v)]
    out: Tensor = wl.attention(q, *stored, **options)
    return out


def error_on_noise(cache: Any) -> float:
    """The norm of the output's error, over that of the output."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 16, 32, 128), torch.randn(2, 1, 4096, 8, 128)
    exact = attend(q, k, v, None)
    return float((attend(q, k, v, cache) - exact).norm() / exact.norm())


def log_probabilities(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v, cache, mask=wl.Mask.causal(), scale=scale)

    return score_with(attention, model, tokens)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = topics["objects"]  # A page of Python's language reference.
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)[:TOKENS])
    exact = log_probabilities(model, tokens, None)
    print(
        "| Cache | Group | Error on noise | Perplexity | Same top token |",
        "|" + " --- |" * 5,
        sep="\n",
    )
    for cache in (None, *CACHES):
        found = log_probabilities(model, tokens, cache) if cache else exact
        perplexity = torch.nn.functional.nll_loss(found, tokens[1:]).exp()
        same = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        kind, group = cache or ("float32", "-")
        figures = f"{error_on_noise(cache):.1%} | {perplexity:.2f} | {same:.1%}"
        print(f"| {kind} | {group or 'row'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
