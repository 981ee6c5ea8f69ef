"""An offloaded model computes what it would on the device, and stays whole on the host."""

import contextlib
import copy
import functools
import gc
import io

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import warploom as wl
from warploom.memory import _layers, _transfer, offload

WIDTH = 32
OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, fused=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "muon": lambda model: wl.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.01),
}
CALLS = {
    "plain": lambda block, x: block(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(wl.memory.checkpoint, policy_fn=lambda *_, **__: True),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), *(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(self.norm(x)).tanh(), 0.1))


class Model(nn.Module):
    def __init__(self, call=CALLS["plain"]):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.blocks, self.call = nn.ModuleList(Block() for _ in range(6)), call

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x).square().mean()


class Pair:
    """A model on the device, and a copy of it that is offloaded."""

    def __init__(self, device, model=None, optimizer="adamw", layers=lambda model: None):
        torch.manual_seed(0)
        self.model, self.tokens = model or Model(), torch.randperm(48).view(4, 12).to(device)
        self.plain = copy.deepcopy(self.model).to(device)
        self.optimizers = [optimizer and OPTIMIZERS[optimizer](x) for x in (self.model, self.plain)]
        options = {"optimizer": self.optimizers[0], "layers": layers(self.model)}
        self.handle = offload(self.model, device=device, **options)

    def each(self, function):
        results = []
        for model in (self.model, self.plain):
            torch.manual_seed(1)
            results.append(function(model))
        assert_same(*results)

    def train(self, steps=2, loss=None):
        for _ in range(steps):
            self.each(lambda model: (loss(model) if loss else model(self.tokens)).backward())
            self.optimizers[1].step()
            self.optimizers[1].zero_grad()
        assert_same(self.model.state_dict(), self.plain.state_dict())
        assert_same(*(x.state_dict()["state"] for x in self.optimizers))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_follows_the_host_s_weights(device, mode):
    pair = Pair(device, optimizer=None)
    for _ in range(2):
        with mode():
            pair.each(lambda model: model(pair.tokens))
        pair.each(lambda model: [p.data.mul_(1.1) for p in model.parameters()])
    assert all(p.is_cpu for p in pair.model.blocks.parameters())
    assert device == "cpu" or all(p.is_pinned() for p in pair.model.blocks.parameters())
    assert pair.model.head.weight.device.type == device


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training(device, optimizer, call):
    pair = Pair(device, Model(CALLS[call]), optimizer)
    pair.train()
    for parameter in pair.model.blocks.parameters():
        state = pair.optimizers[0].state.get(parameter, {})
        assert all(x.is_cpu for x in state.values() if x.ndim)


@pytest.mark.parametrize("budget", [0, 0.5])
def test_a_checkpoint_inside_each_layer(device, budget):
    model = Model()
    model.blocks = nn.ModuleList(
        wl.memory.selective_checkpoint_wrapper(block, budget) for block in model.blocks
    )
    Pair(device, model).train()


def test_a_checkpoint_around_several_layers(device):
    pair = Pair(device)
    pair.train(loss=lambda model: checkpoint(model, pair.tokens, use_reentrant=False))


@pytest.mark.parametrize("ends_too", [False, True])
def test_tied_weights_and_repeated_layers(device, ends_too):
    model = Model()
    model.head.weight = model.embedding.weight
    model.blocks[4].up.weight = model.blocks[0].down.weight
    model.blocks[5] = model.blocks[2]
    layers = (lambda x: [x.embedding, *x.blocks, x.head]) if ends_too else lambda _: None
    pair = Pair(device, model, layers=layers)
    pair.train()
    pair.train(loss=lambda model: model(pair.tokens) + model(pair.tokens.flip(0)))
    assert model.blocks[4].up.weight is model.blocks[0].down.weight


def test_accumulation_with_a_schedule_and_a_layer_left_out(device):
    pair = Pair(device)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in pair.optimizers]
    x = torch.randn(3, WIDTH, device=device)
    for _ in range(2):
        with pair.handle.accumulate():
            for row in pair.tokens[:2]:
                pair.each(lambda model, row=row: model(row).backward())
        pair.each(lambda model: [p.grad for p in model.parameters()])
        pair.train(1, loss=lambda model: model.blocks[3](x).sum())
        assert all(p.grad is None for p in pair.model.parameters())
        for schedule in schedules:
            schedule.step()


def test_without_an_optimizer_gradients_reach_the_host(device):
    pair = Pair(device, Model(CALLS["reentrant"]), optimizer=None)
    for model in (pair.model, pair.plain):
        model.blocks[1].requires_grad_(False)
    for _ in range(2):
        pair.each(lambda model: (model(pair.tokens) + model(pair.tokens[:1])).backward())
        pair.each(lambda model: [p.grad for p in model.parameters()])
        pair.each(lambda model: model.zero_grad())


class Stateful(nn.Module):
    """It updates its buffers, returns a view of a weight, and has a loss of its own."""

    def __init__(self):
        super().__init__()
        self.norm, self.weight = nn.BatchNorm1d(WIDTH), nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.register_buffer("table", torch.randn(_layers._LEAST_STREAMED_BUFFER_BYTES // 4))

    def forward(self, x):
        self.table[:WIDTH] += 1
        out = self.norm(x) @ self.weight + self.table[:WIDTH]
        self.penalty = (x @ self.weight).square().mean()
        return out, self.weight[0]


def test_buffers_views_and_side_losses(device):
    pair = Pair(device, nn.ModuleList(Stateful() for _ in range(5)), "sgd")
    start = torch.randn(8, WIDTH, device=device)

    def loss(layers):
        x, total = start, 0
        for layer in layers:
            x, view = layer(x.sin())
            total = total + view.sum() + layer.penalty
        return (total + x.mean()) / 100

    pair.train(loss=loss)
    assert pair.model[0].table.is_cpu


def test_autocast_and_compile(device):
    pair = Pair(device, optimizer="sgd")
    pair.train(loss=torch.autocast(device, torch.bfloat16)(lambda model: model(pair.tokens)))
    for block in (*pair.model.blocks, *pair.plain.blocks):
        block.compile(backend="eager")
    pair.train()


@pytest.mark.parametrize("call", ["plain", "checkpoint"])
def test_at_most_three_layers_are_on_the_device(device, call, monkeypatch):
    pair, copies, counts = Pair(device, Model(CALLS[call])), [], []
    weights = {block.up.weight for block in pair.model.blocks}
    upload = _transfer.Copier.upload

    def counted(copier, sources):
        transfer = upload(copier, sources)
        if sources and sources[0] in weights:
            copies.append(StorageWeakRef(transfer._tensors[0].untyped_storage()))
            counts.append(sum(not copy.expired() for copy in copies))
        return transfer

    monkeypatch.setattr(_transfer.Copier, "upload", counted)
    pair.train(2)
    assert max(counts) == 3
    assert len(copies) == 2 * (6 + 4)  # The last two stay for the backward pass.
    assert all(copy.expired() for copy in copies)


@pytest.mark.parametrize("where", ["forward", "interrupt", "backward", "optimizer"])
def test_the_model_is_whole_after_an_exception(device, where):
    pair = Pair(device)
    pair.train(1)
    model, optimizer = pair.model, pair.optimizers[0]
    parameters, kind = (
        list(model.parameters()),
        KeyboardInterrupt if where == "interrupt" else OSError,
    )
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def fail(*_):
        raise kind

    inner = model.blocks[2].up
    register = {"backward": inner.register_full_backward_hook}.get(
        where, inner.register_forward_hook
    )
    hook = (optimizer.register_step_post_hook if where == "optimizer" else register)(fail)
    with hook, pytest.raises(kind):
        model(pair.tokens).backward()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    changed = {name for name, x in model.state_dict().items() if not x.equal(saved[0][name])}
    stepped = ("blocks.3", "blocks.4", "blocks.5") if where == "backward" else ()
    assert changed == {name for name in saved[0] if name.startswith(stepped)}
    assert inner.weight.is_cpu
    optimizer.zero_grad()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    pair.train()


@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
def test_resuming_and_removing(device, optimizer):
    pair, file = Pair(device, optimizer=optimizer), io.BytesIO()
    pair.train(1)
    torch.save(pair.optimizers[0].state_dict(), file)
    file.seek(0)
    pair.optimizers[0].load_state_dict(torch.load(file))
    pair.train()
    pair.handle.remove()
    pair.model = copy.deepcopy(pair.model).to(device)
    pair.each(lambda model: model(pair.tokens))


@pytest.mark.gpu
def test_large_layers_under_a_slow_stream():
    """Copies that did not wait for the computation, or it for them, would show here."""
    torch.manual_seed(0)
    pair = Pair("cuda", nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(8))), "sgd")
    x = torch.randn(64, 1536, device="cuda")
    for slow in (False, True):
        with contextlib.ExitStack() as hooks, torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            for layer in pair.model if slow else ():
                for register in (layer.register_forward_hook, layer.register_full_backward_hook):
                    hooks.enter_context(register(lambda *_: torch.cuda._sleep(5_000_000)))
            pair.train(3, loss=lambda model: model(x).square().mean())
    assert pair.model[0].weight.is_pinned()


def test_a_model_that_is_dropped_frees_its_memory(device):
    pair = Pair(device)
    pair.train(1)
    memory = StorageWeakRef(pair.model.blocks[0].up.weight.untyped_storage())
    del pair
    gc.collect()
    assert memory.expired()


def test_a_transformers_model_trains_and_generates(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=4, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable()
    pair = Pair(device, model, "sgd")
    pair.train(loss=lambda model: model(pair.tokens, labels=pair.tokens).loss)
    pair.each(lambda model: model.eval().generate(pair.tokens, max_new_tokens=3))


def test_misuse_is_named():
    model = Model()
    for options, message in [
        ({"layers": []}, "found no layers"),
        ({"layers": [Block()]}, "is not in model"),
        ({"layers": [model.blocks[0], model.blocks[0].up]}, "'blocks.0.up' is inside"),
        ({"optimizer": OPTIMIZERS["sgd"](Block())}, "parameter that is not in model"),
        ({"device": "meta"}, "device is meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            offload(model, **{"device": "cpu", **options})
    with pytest.raises(ValueError, match="on the meta device"):
        offload(Model().to("meta"), device="cpu")
    pair = Pair("cpu", model)
    with pytest.raises(ValueError, match="offloaded already"):
        offload(model, device="cpu")
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    first, second = model(pair.tokens), model(pair.tokens)
    first.backward()
    with pytest.raises(RuntimeError, match=r"has changed since|inplace operation"):
        second.backward()
    model.call = CALLS["reentrant"]
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (model(pair.tokens) + model(pair.tokens)).backward()
    model.load_state_dict(Model().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="has been replaced"):
        model(pair.tokens)


def test_changes_to_saved_tensors_are_caught():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    offload(model, device="cpu")
    x = torch.randn(2, 4)
    for changed, message in ((x, "inplace operation"), (model[1].weight, "has changed since")):
        loss = model(x).sum()
        changed.detach().add_(1)
        with pytest.raises(RuntimeError, match=message):
            loss.backward()
