"""Greedy, batched generation from a Llama checkpoint over a paged cache, beside transformers'."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import warploom as wl

QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about the sea.",
    "Explain in two sentences why the sky is blue.",
    "Give me three tips for learning a new language quickly, and say which matters most.",
]
PAGE_SIZE = 16
Tokens = list[list[int]]


class Decoder:
    """Runs a Llama's own layers, with our attention and cache between them."""

    def __init__(self, model: Any, pages: int) -> None:
        config = model.config
        self.model, self.head_size = model, config.head_dim
        self.rope = wl.Rope(theta=config.rope_parameters["rope_theta"])
        self.cache = wl.PagedCache(
            layers=config.num_hidden_layers,
            pages=pages,
            page_size=PAGE_SIZE,
            kv_heads=config.num_key_value_heads,
            head_size=self.head_size,
            dtype=model.dtype,
            device=model.device,
        )
        self.step = wl.deploy.cuda_graph(self.next_tokens)

    def next_tokens(self, tokens: Tensor, sequences: wl.Sequences) -> Tensor:
        """`tokens` are the new ones of all sequences, end to end."""
        body = self.model.model
        x = body.embed_tokens(tokens)[None]
        for layer, *cache in zip(body.layers, self.cache.k, self.cache.v, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).unflatten(-1, (-1, self.head_size))
                for project in (own.q_proj, own.k_proj, own.v_proj)
            )
            q = wl.append_to_cache(q, k, v, *cache, sequences=sequences, rope=self.rope)
            attended = wl.attention(q, *cache, sequences=sequences, mask=wl.Mask.causal())
            x = x + own.o_proj(attended.flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        assert sequences.query_offsets is not None
        logits: Tensor = self.model.lm_head(body.norm(x[0, sequences.query_offsets[1:] - 1]))
        return logits.argmax(-1)

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        sequences = self.cache.extend({s: len(prompt) for s, prompt in prompts.items()})
        tokens = [token for prompt in prompts.values() for token in prompt]
        return self.next_tokens(torch.tensor(tokens, device=self.model.device), sequences)

    def generate(self, prompts: Tokens, count: int) -> Tokens:
        # What all prompts begin with is computed and stored once.
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        prefix = [same[0] for same in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]
        root = self.cache.add()
        if prefix:
            self.prefill({root: prefix})
        rests = {self.cache.fork(root): prompt[len(prefix) :] for prompt in prompts}
        steps = [self.prefill(rests)]
        while len(steps) < count:
            steps.append(self.step(steps[-1], self.cache.extend(dict.fromkeys(rests, 1))))
        for sequence in (root, *rests):
            self.cache.free(sequence)
        return torch.stack(steps, 1).tolist()


def generate_by_transformers(model: Any, prompts: Tokens, count: int) -> Tokens:
    longest = max(map(len, prompts))
    padded = torch.tensor([[-1] * (longest - len(p)) + p for p in prompts], device=model.device)
    model.generation_config.eos_token_id = None  # Both make `count` tokens, whatever they are.
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    tokens = model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), **options)
    return list(tokens[:, longest:].tolist())


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer, or random weights in SmolLM2-135M's shape and None."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer
    except OSError as error:
        print(f"Could not load {name}, so the weights are random: {str(error).splitlines()[0]}\n")
    torch.manual_seed(0)
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=30)
    return transformers.LlamaForCausalLM(config), None


def encode(tokenizer: Any, question: str) -> list[int]:
    if tokenizer is None:
        return list(f"Answer this question briefly. {question}".encode())
    chat = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def timed(name: str, generate: Callable[[], Tokens], warm_up: bool) -> Tokens:
    if warm_up:
        generate()
    start = time.perf_counter()
    tokens = generate()
    print(
        f"{name:<12} {sum(map(len, tokens)) / (time.perf_counter() - start):8.1f} tokens a second"
    )
    return tokens


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48, help="to generate for each question")
    parser.add_argument("--device", type=torch.device, default=wl.deploy.default_device())
    arguments = parser.parse_args()
    if (count := arguments.tokens) < 1:
        parser.error("--tokens needs to be at least 1")
    model, tokenizer = load(arguments.model)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        parser.error(f"{arguments.model} is not a Llama with plain RoPE")
    model.to(arguments.device, torch.float32).eval()

    prompts = [encode(tokenizer, question) for question in arguments.questions]
    decoder = Decoder(model, 1 + sum((len(prompt) + count) // PAGE_SIZE + 1 for prompt in prompts))
    on_gpu = arguments.device.type == "cuda"  # Where the first run compiles and captures.
    ours = timed("warploom", lambda: decoder.generate(prompts, count), on_gpu)
    theirs = timed("transformers", lambda: generate_by_transformers(model, prompts, count), on_gpu)
    for question, tokens in zip(arguments.questions, ours, strict=True):
        if tokenizer is not None:
            answer = tokenizer.decode(tokens).partition(tokenizer.eos_token)[0]
            print(f"\n> {question}\n{answer}")
    print(f"\nThe tokens {'equal' if ours == theirs else 'DIFFER FROM'} those of transformers.")
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main())
