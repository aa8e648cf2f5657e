"""The examples, and the code that the README and the docs show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cutlass_ops
from tests.helpers import kernels_launched

ROOT = Path(__file__).parents[1]
LAYERS = 2


def snippets(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if containing in block]


def run_example(name, *arguments, device, launcher=()):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    command = [sys.executable, *launcher, ROOT / "examples" / name, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """A folder with a small Llama and its tokenizer."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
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


def test_generate(device, random_model):
    options = ["--fp8"] if device == "cuda" else []
    output = run_example("generate.py", "--model", random_model, "--tokens", 6, *options, device=device)
    assert re.search(r"^\d +decode_attention", output, re.MULTILINE), output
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


def test_the_readmes_generate_snippet(device, random_model, monkeypatch):
    (snippet,) = snippets("README.md", ".generate(")
    snippet = re.sub(r'(?m)^name = ".*"$', f"name = {str(random_model)!r}", snippet).replace('"cuda"', repr(device))
    if device == "cpu":
        monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
        monkeypatch.setattr("cutlass_ops.lowering.capturable.backend", lambda module, _: module)  # for speed

    names = {}
    exec(snippet, names)
    assert not cutlass_ops.optimize(names["model"]).off

    # Each token must be the eager model's choice, or tie with it to within bf16.
    model, tokens, start = names["model"], names["tokens"], names["prompt"]["input_ids"].shape[1]
    with torch.no_grad():
        logits = model(tokens).logits[0, start - 1 : -1].float()
    chosen = logits.gather(1, tokens[0, start:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() <= 2**-5 * logits.abs().max()

    if device == "cuda":
        launched = kernels_launched(lambda: exec(snippet[snippet.index("tokens = ") :], names))
        assert any("cutlass_ops" in kernel for kernel in launched), set(launched)


def test_the_snippets_of_the_ops_page(device):
    blocks = snippets("docs/ops.md", "assert ")
    assert len(blocks) >= 4
    for block in blocks:
        names = {"torch": torch, "cutlass_ops": cutlass_ops, "device": device}
        exec(block, names)
        assert names["out"].isfinite().all()


def test_the_snippets_of_the_attention_page(device):
    blocks = snippets("docs/attention.md", "assert ")
    assert len(blocks) == 2
    for block in blocks:
        exec(block, {"torch": torch, "cutlass_ops": cutlass_ops, "device": device})


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []
