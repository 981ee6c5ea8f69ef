"""Perplexity, size and speed of a pretrained language model at each precision."""

import argparse
import copy
import functools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import warploom as wl

PRECISIONS: dict[str, dict[str, Any] | None] = {
    "bfloat16": None,
    "int8": {"kind": "int8"},
    "fp8": {"kind": "fp8"},
    "int4, groups of 32": {"kind": "int4", "group_size": 32},
    "int4, groups of 64": {"kind": "int4", "group_size": 64},
    "int4, groups of 128": {"kind": "int4", "group_size": 128},
}
PAGES = ("objects", "exceptions", "naming", "types")  # Of Python's language reference.
WINDOW = 512
NEW_TOKENS = 16


def timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    start = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


def score(model: Any, windows: list[Tensor]) -> tuple[float, Tensor, float]:
    """The perplexity, the likeliest next token at each place, and the tokens read in a second."""
    loss, choices, speeds = 0.0, [], []
    for tokens in windows:
        out, seconds = timed(functools.partial(model, tokens[None], use_cache=False), tokens.device)
        logits = out.logits[0, :-1].float()
        loss += F.cross_entropy(logits, tokens[1:], reduction="sum").item()
        choices.append(logits.argmax(-1))
        speeds.append(len(tokens) / seconds)
    choice = torch.cat(choices)
    return math.exp(loss / len(choice)), choice, max(speeds)  # The first may compile kernels.


def decoding_speed(model: Any, tokens: Tensor) -> float:
    """Tokens a second, one at a time."""
    prompt = tokens[None, :1]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    generate = functools.partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), **options
    )
    return NEW_TOKENS / min(timed(generate, tokens.device)[1] for _ in range(2))


def megabytes(model: Any) -> float:
    tensors = (*model.parameters(), *model.buffers())  # Tied weights count once.
    return float(sum(tensor.nbytes for tensor in tensors) / 1e6)


@torch.no_grad()
def print_table(original: Any, windows: list[Tensor]) -> None:
    columns = ["Weights", "Perplexity", "Same top token", "MB", "Prompt tokens/s", "New tokens/s"]
    print("| " + " | ".join(columns) + " |\n|" + " --- |" * len(columns))
    reference, skipped = None, {}
    for name, options in PRECISIONS.items():
        model = copy.deepcopy(original)
        if options:
            skipped = wl.quant.quantize_(model, **options).skipped
        perplexity, choices, reading = score(model, windows)
        reference = choices if reference is None else reference
        same = (choices == reference).float().mean()
        print(
            f"| {name} | {perplexity:.2f} | {same:.1%} | {megabytes(model):.0f} "
            f"| {reading:.0f} | {decoding_speed(model, windows[0]):.1f} |",
            flush=True,
        )
    for name, reason in skipped.items():
        print(f"\n{name} stays in bfloat16: {reason}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's manual")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of its tokens to score")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wl.register_transformers()
    try:
        if arguments.text:
            text = arguments.text.read_text(encoding="utf-8")
        else:
            text = "\n".join(topics[page] for page in PAGES)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        ids = tokenizer.encode(text)[: max(arguments.tokens, 0)]
        if len(ids) < 2:
            raise ValueError(f"there are {len(ids)} tokens to score, but it takes at least 2")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.bfloat16, attn_implementation="warploom"
        )
    except (OSError, ValueError) as error:
        print(f"quantize.py: {str(error).splitlines()[0]}", file=sys.stderr)
        return 1

    print(f"{arguments.model} on {arguments.device}, over {len(ids)} tokens\n")
    windows = torch.tensor(ids, device=arguments.device).split(WINDOW)
    print_table(model.to(arguments.device).eval(), list(windows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
