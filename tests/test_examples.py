"""The programs in examples/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.card import RUNS_HOPPER_KERNELS

ROOT = Path(__file__).parents[1]
LAYERS = 2


def run_example(name, *arguments, device, launcher=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    command = [sys.executable, *launcher, ROOT / "examples" / name, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))


def save_random_model(folder):
    """Writes a small Llama and its tokenizer."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names).save_pretrained(folder)
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2,
        vocab_size=64, eos_token_id=None,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_quickstart(device):
    output = run_example("quickstart.py", device=device)
    assert "Matches eager" in output
    assert re.search(r"decode_attention .* repeat_kv", output), output
    if device == "cpu":
        assert "3 routed, 0 left to stock" in output
        assert "run their PyTorch references" in output
    else:
        assert re.search(r"torch.compile: [\d.]+ µs a step; with cutlass_ops: [\d.]+ µs", output)


def test_moe(device):
    output = run_example("moe.py", device=device)
    assert output.count("matches the loop") == 6, output
    assert ("nothing is timed" if device == "cpu" else "µs") in output


def test_plain_decoder(device):
    output = run_example("plain_decoder.py", device=device)
    assert "8 steps match eager" in output
    assert "cache write" in output or not (device == "cpu" or RUNS_HOPPER_KERNELS)


def test_generate(device, random_model):
    options = ["--fp8"] if device == "cuda" else []
    output = run_example("generate.py", "--model", random_model, "--tokens", 6, *options, device=device)
    assert re.search(r"^\d +(fused_)?decode_attention", output, re.MULTILINE), output
    assert "6 tokens in" in output


@pytest.mark.gpu
def test_tensor_parallel_over_nccl(cuda):
    """On one card there is one rank, whose tensors are DTensors all the same."""
    ranks = min(torch.cuda.device_count(), 2)
    torchrun = f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
    output = run_example("tensor_parallel.py", device="cuda", launcher=torchrun.split())
    assert "on the CPU" not in output
    assert re.search(r"^1 +decode_attention", output, re.MULTILINE), output
    assert "Matches the whole layer on every rank" in output
