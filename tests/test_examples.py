import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name))["main"]()


@pytest.mark.skipif(
    not (shutil.which("cmake") and (ROOT / "build" / "libwarploom.so").exists()),
    reason="needs CMake and the build folder",
)
def test_a_cpp_program_finds_the_installed_package(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    lines = run(build / "causal_attention").splitlines()
    assert lines[1:] == ["out: 1 1.5 2 2.5", "gradient of v: 2.08333 1.08333 0.583333 0.25"]


def test_training_follows_pytorchs_loss_curve(monkeypatch, capsys):
    size = ["--layers=1", "--width=64", "--vocabulary=256", "--length=32", "--batch=2", "--steps=6"]
    assert run_example("train_gpt2.py", *size, "--device=cpu", monkeypatch=monkeypatch) == 0
    assert "ms a step" in capsys.readouterr().out


def test_generation_over_the_paged_cache_equals_that_of_transformers(device, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")

    def missing(name):
        raise OSError("offline")

    def small(config=transformers.LlamaConfig, **sizes):
        # Weights this large make each token depend on all before it.
        return config(**sizes | {"num_hidden_layers": 2, "vocab_size": 256}, initializer_range=0.2)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", missing)
    monkeypatch.setattr("transformers.LlamaConfig", small)
    assert (
        run_example("generate.py", "--tokens=12", f"--device={device}", monkeypatch=monkeypatch)
        == 0
    )
    printed = capsys.readouterr().out
    assert "the weights are random" in printed and printed.count("tokens a second") == 2


def test_quantising_prints_a_row_for_each_precision(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=384)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda _: transformers.ByT5Tokenizer()
    )
    options = [f"--model={tmp_path}", "--device=cpu"]
    assert run_example("quantize.py", *options, "--tokens=40", monkeypatch=monkeypatch) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "% |" in line]
    perplexities = [float(row[2]) for row in rows]
    assert perplexities == pytest.approx([perplexities[0]] * 6, rel=0.05)
    assert len(set(perplexities)) > 3
    assert run_example("quantize.py", *options, "--text=absent", monkeypatch=monkeypatch) == 1
    assert "absent" in capsys.readouterr().err
