"""`cutlass-ops serve`, as a process on loopback, and the example of continuous batching."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.hf.helpers import count_calls, small_config

ROOT = Path(__file__).parents[2]
NEW = 6
CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small Llama, whose token `i` is the word `wi`."""
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = small_config("llama", initializer_range=0.08)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    return folder


@contextmanager
def server(folder, device, log, *options):
    """Yields its address once it answers."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "CUTLASS_OPS_ROUTE": "always"}
    command = [sys.executable, "-m", "cutlass_ops", "serve", folder, "--device", device, *options]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while not is_up(address):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The model may have a process of its own.
        process.wait()


def is_up(address):
    with suppress(OSError), CLIENT.open(f"{address}/health", timeout=5):
        return True
    return False


def chat(address, model, prompt, stream):
    body = {"model": str(model), "messages": [{"role": "user", "content": prompt}], "max_tokens": NEW, "temperature": 0}
    data, headers = json.dumps(body | {"stream": stream}).encode(), {"Content-Type": "application/json"}
    with CLIENT.open(urllib.request.Request(f"{address}/v1/chat/completions", data, headers), timeout=300) as response:
        if not stream:
            return json.load(response)["choices"][0]["message"]["content"]
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


@torch.no_grad()
def assert_stock_chooses(folder, prompt, answer):
    """Each token must be stock's choice, or tie with it to within float16."""
    row = torch.tensor([[int(word[1:]) for word in f"{prompt} {answer}".split()]])
    assert len(answer.split()) == NEW
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(row).logits[
        0, -NEW - 1 : -1
    ]
    assert (logits.amax(1) - logits.gather(1, row[0, -NEW:, None])[:, 0]).max() <= 2**-8 * logits.abs().max()


def test_the_server_answers_requests_at_once_with_stocks_tokens(device, folder, tmp_path):
    generator, log = torch.Generator().manual_seed(1), tmp_path / "log"
    prompts = [
        " ".join(f"w{i}" for i in torch.randint(64, (n,), generator=generator).tolist()) for n in (3, 150, 20, 41)
    ]
    options = "--continuous-batching --cb-block-size 16 --cb-num-blocks 64 --cb-max-batch-tokens 128"
    with server(folder, device, log, *options.split()) as address, ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda i: chat(address, folder, prompts[i], stream=i % 2 == 1), range(len(prompts))))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_stock_chooses(folder, prompt, answer)
    assert "on   continuous batching" in log.read_text()
    assert "continuous batching runs" not in log.read_text()


def test_the_example(folder, monkeypatch, capsys):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    monkeypatch.setattr(sys, "argv", ["generate_batch.py", "w1 w2 w3", "w4", "--model", str(folder), "--tokens", "4"])
    calls = count_calls(monkeypatch, "decode_attention")
    runpy.run_path(str(ROOT / "examples" / "generate_batch.py"), run_name="__main__")
    assert "8 tokens in" in capsys.readouterr().out and calls["decode_attention"]
