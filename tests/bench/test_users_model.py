"""`bench hf:NAME`, on tiny models, with its processes' work done in this one unless there is a GPU."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from cutlass_ops.bench import users_model
from cutlass_ops.bench.suites import chat
from cutlass_ops.cli import bench_model
from cutlass_ops.utils.worker import WorkerError
from tests.bench.test_chat import Here
from tests.bench.test_command import bench
from tests.hf import packed_checkpoints
from tests.lowering.helpers import tiny_model

LAYER = 2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512


class Inline(Here):
    def call(self, function, *args, timeout):
        try:
            return function(*args)
        except ImportError as error:
            raise WorkerError(str(error)) from error


@pytest.fixture
def on_the_cpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("from_pretrained would move the model to the GPU")
    subject_of = bench_model.subject_of
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    monkeypatch.setattr("cutlass_ops.lowering.capturable.backend", lambda module, _: module)
    monkeypatch.setattr("cutlass_ops.cli.bench._refuse_without_gpu", lambda: None)
    monkeypatch.setattr(users_model, "Worker", Inline)
    monkeypatch.setattr(chat, "NEW_TOKENS", 6)
    monkeypatch.setattr(bench_model, "subject_of", lambda *args: replace(subject_of(*args), device="cpu"))


def test_stock_against_ours_though_every_token_would_end_it(on_the_cpu, tmp_path):
    model = tiny_model()
    model.config.eos_token_id = model.generation_config.eos_token_id = list(range(128))
    model.save_pretrained(tmp_path)

    result = bench(f"hf:{tmp_path}", "--prompt", 32, "--batch", 2, "--json", tmp_path / "out.json")

    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "out.json").read_text())
    times = {name: saved[name]["figures"]["token_us"] for name in users_model.VARIANTS}
    ratio = min(times["stock"], times["stock_compiled"]) / times["ours"]
    assert f"{ratio:.2f} times as fast" in result.stdout and "2 prompts of 32 tokens" in result.stdout
    assert saved["ours"]["off"] == {}
    assert saved["ours"]["figures"]["bytes"] == pytest.approx(2 * (LAYER + 256 * 128 + 2 * 2 * 32 * 128), rel=0.01)


def test_a_format_that_stock_cannot_load_still_has_our_time(on_the_cpu, tmp_path):
    packed_checkpoints.awq(tmp_path)

    result = bench(f"hf:{tmp_path}", "--prompt", 8, "--json", tmp_path / "out.json")

    assert result.exit_code == 0 and "stock failed: " in result.stdout and "times as fast" not in result.stdout
    moved = json.loads((tmp_path / "out.json").read_text())["ours"]["figures"]["bytes"]
    assert 0.8 < moved / (tmp_path / "model.safetensors").stat().st_size < 1.1


def test_a_config_alone_gets_random_weights_and_no_tower_in_its_floor(on_the_cpu, tmp_path):
    vision = dict(num_hidden_layers=1, hidden_size=64, intermediate_size=4096, num_attention_heads=1)
    transformers.LlavaConfig(text_config=tiny_model().config, vision_config=vision).save_pretrained(tmp_path)

    result = bench(f"hf:{tmp_path}", "--prompt", 8, "--ours-only", "--weights", "int8", "--json", tmp_path / "out.json")

    assert result.exit_code == 0 and "with random weights" in result.stdout, result.output
    saved = json.loads((tmp_path / "out.json").read_text())
    assert "stock" not in saved and saved["ours"]["figures"]["bytes"] == pytest.approx(LAYER + 2 * 256 * 128, rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hf:llama matmul", "must be the only one"),
        ("hf:llama --plot a.svg", "cannot go with --plot"),
        ("hf:llama --weights int3", "weights is 'int3'"),
        ("hf:llama --prompt 2000", "do not hold a prompt of 2000"),
        ("hf:bert", "no generate() to time"),
        ("hf:./missing", "does not exist"),
        ("matmul --batch 2", "cannot go with --batch"),
        ("hf:llama", "needs an NVIDIA GPU"),
    ],
)
def test_what_cannot_be_timed_says_why(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for kind in ("llama", "bert"):
        transformers.AutoConfig.for_model(kind).save_pretrained(kind)

    result = bench(*arguments.split())

    assert result.exit_code == 2 and message in result.output


@pytest.mark.gpu
def test_on_the_gpu_a_token_takes_longer_than_its_floor(tmp_path):
    tiny_model().save_pretrained(tmp_path)

    result = bench(f"hf:{tmp_path}", "--prompt", 64, "--json", tmp_path / "out.json")

    saved = json.loads((tmp_path / "out.json").read_text())
    assert [saved[name]["failure"] for name in users_model.VARIANTS] == [None] * 3 and result.exit_code == 0
    assert 0 < saved["ours"]["figures"]["floor_us"] < saved["ours"]["figures"]["token_us"]
