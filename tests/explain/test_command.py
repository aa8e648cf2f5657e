"""`cutlass-ops explain`, on scripts and on models that are only a config."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from cutlass_ops import cli
from tests.hf.packed_checkpoints import edit_config
from tests.lowering.helpers import FP8_LAYER, HEAD
from tests.lowering.test_check import plant_in_wrapper

SCRIPT = """\
import sys
import torch
from neighbour import WIDTH

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow = torch.nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16)
        self.wide = torch.nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = self.narrow(x).relu()
        return self.wide(x.float()).bfloat16(), torch.nn.functional.scaled_dot_product_attention(q, q, q)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        return [layer(x + index) for index, layer in enumerate(self.layers)]

if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    q = torch.randn(1, 2, 1, 64)
    with torch.no_grad():
        torch.compile(Model(), mode="reduce-overhead")(torch.randn(4, WIDTH, dtype=torch.bfloat16))
"""
MATMUL = """\
import torch
x = torch.randn(8, 64, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
torch.compile(lambda x, w: x @ w.t())(x, x.clone())
"""


def run(*arguments):
    return CliRunner().invoke(cli.app, ["explain", *map(str, arguments)], catch_exceptions=False)


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "neighbour.py").write_text("WIDTH = 64")
        (tmp_path / "job.py").write_text(textwrap.dedent(text))
        return tmp_path / "job.py"

    return write


@pytest.fixture
def llama(tmp_path):
    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, vocab_size=128)
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    return f"hf:{tmp_path}"


def test_script_gets_its_arguments_and_layers_share_a_row(script, default_route):
    argv = list(sys.argv)

    result = run(script(SCRIPT), "-n", 3, "--target", "sm90", "--batch=2", "--", "--json")

    assert result.exit_code == 0, result.output
    assert "arguments: ['-n', '3', '--batch=2', '--json']" in result.stdout
    assert ["3", "mm", "job.py:12", "layers.{0-2}.narrow"] in [row[:4] for row in rows(result)]
    assert ["3", "aten.mm", "job.py:13", "layers.{0-2}.wide"] in [row[:4] for row in rows(result)]
    assert "reason: the inputs are torch.float32" in result.stdout
    assert sys.argv == argv


def test_json_is_all_of_stdout(script):
    path = script(MATMUL + "import os; print('Python'); os.system('echo child'); raise SystemExit(0)")

    done = subprocess.run(
        [sys.executable, "-m", "cutlass_ops", "explain", "--json", path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (call,) = report["rewrites"]
    assert (report["version"], call["op"], call["source"], call["shapes"]["a"]) == (1, "mm", f"{path}:3", [8, 64])
    assert "cutlass_ops_mm" in report["code"] and "Python" in done.stderr and "child" in done.stderr


def test_check_passes_and_then_names_a_wrong_kernel(script, monkeypatch):
    path = script(MATMUL)
    right = run("--check", path)
    plant_in_wrapper(monkeypatch, "mm", lambda out: out.flip(0))
    wrong = run("--check", "--json", path)

    assert right.exit_code == 0 and rows(right)[-1] == ["1", "mm", "job.py:3", "-", "agrees"]
    assert wrong.exit_code == 1 and f"mm at {path}:3 disagrees with stock" in wrong.stderr
    assert json.loads(wrong.stdout)["checked"][0]["worst"] > 1


def test_check_fails_though_the_script_catches_the_error(script, monkeypatch):
    plant_in_wrapper(monkeypatch, "mm", lambda out: -out)

    result = run("--check", script(f"try:\n{textwrap.indent(MATMUL, '    ')}except Exception:\n    pass"))

    assert result.exit_code == 1 and "disagrees with stock" in result.stderr and "DISAGREES" in result.stdout


def test_check_of_nothing_is_no_success(script, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "never")

    result = run("--check", script(MATMUL))

    assert result.exit_code == 1 and "Nothing was checked" in result.stderr


def test_script_that_raises_still_gets_its_report(script, tmp_path):
    path = script(MATMUL + "raise KeyError('its own')")

    result = run(path, "--target", "sm90", "--html", tmp_path / "page.html")

    assert result.exit_code == 1 and "1 routed" in result.stdout and (tmp_path / "page.html").exists()
    assert f'(most recent call last):\n  File "{path}", line 4' in result.stderr
    assert "KeyError: 'its own'" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "Nothing was compiled"),
        ("import sys; sys.exit(3)", "exited with 3"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_script_that_compiles_nothing(script, text, message):
    result = run(script(text), "--json")

    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


@pytest.mark.parametrize("options", [[], ["--fp8"]], ids=["bf16", "fp8"])
def test_model_from_its_config_alone(llama, default_route, options):
    result = run(llama, "--target", "sm90", "--json", "--batch", 4, "--context", 512, *options)

    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    calls = report["rewrites"]
    (attention,) = (call for call in calls if "attention" in call["op"])
    assert [4, 2, 512, 64] in attention["shapes"].values() and "modeling_llama.py:" in attention["source"]
    assert (attention["module"], attention["repeats"]) == ("model.layers.{0-1}.self_attn", 2)
    assert all(call["kernel"].startswith("sm90_") for call in calls)
    assert report["coverage"] == {"bytes": 1, "flops": 1} and "the decode step after optimize" in report["subject"]
    assert report["layer_launches"] == [report["launches_per_layer"]] * 2 and 5 <= report["launches_per_layer"] <= 12

    layers, head, cache = 2 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512), 256 * 128, 2 * 2 * 4 * 2 * 512 * 64
    least = layers * (1 if options else 2) + 2 * head + 2 * cache
    assert least < sum(call["bytes"] * call["repeats"] for call in calls) < 1.05 * least
    assert sum(call["flops"] * call["repeats"] for call in calls) == 2 * 4 * (layers + head) + 2 * 2 * cache
    assert report["floor_us"] == pytest.approx(least / 3.1e6, rel=0.05)


def test_vision_language_model_with_experts_and_a_window(tmp_path, default_route):
    text = dict(model_type="mixtral", num_hidden_layers=1, hidden_size=128, intermediate_size=128, vocab_size=128)
    text |= dict(num_attention_heads=2, num_key_value_heads=2, num_local_experts=8, sliding_window=256)
    transformers.LlavaConfig(text_config=text, vision_config={"num_hidden_layers": 1}).save_pretrained(tmp_path)

    result = run(f"hf:{tmp_path}", "--target", "sm90", "--json")

    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    experts = sum(call["bytes"] for call in report["rewrites"] if call["module"].endswith("experts"))
    assert experts == pytest.approx(2 * 3 * 128 * 128 * 2, rel=0.05)  # two of the eight
    assert any([1, 2, 256, 64] in call["shapes"].values() for call in report["rewrites"])
    assert "after optimize" in report["subject"] and "the towers" in report["notes"][-1]


def test_quantized_checkpoint_from_its_config_alone(llama, tmp_path, default_route):
    edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})

    result = run(llama, "--target", "sm90", "--json", "--layers", 1, "--kv-cache", "fp8")

    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    linears = sum(call["bytes"] for call in report["rewrites"] if "mixed_mm" in call["op"])
    (attention,) = (call for call in report["rewrites"] if "attention" in call["op"])
    assert linears == pytest.approx(589_824 * (1 / 2 + 4 / 128), rel=0.03) and report["subject"].endswith("in awq")
    assert attention["bytes"] == pytest.approx(2 * 2 * 2048 * 64, rel=0.01) and report["coverage"]["bytes"] == 1


def test_nf4_is_shown_with_its_kernel(tmp_path, default_route):
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    transformers.BertConfig(num_hidden_layers=1, quantization_config=quantization).save_pretrained(tmp_path)

    report = json.loads(run(f"hf:{tmp_path}", "--json", "--target", "sm90").stdout)

    assert "in bitsandbytes" in report["subject"]
    assert any("nf4" in call["kernel"] for call in report["rewrites"])


def test_an_encoder_is_shown_in_its_format(tmp_path, default_route):
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    quantization = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    quantization["config_groups"] = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    transformers.BertConfig(num_hidden_layers=1, quantization_config=quantization).save_pretrained(tmp_path)

    report = json.loads(run(f"hf:{tmp_path}", "--json", "--target", "sm90").stdout)

    assert any("nvfp4" in call["kernel"] for call in report["rewrites"])


def test_a_format_that_is_not_read_says_so(tmp_path):
    quantization = {"quant_method": "aqlm"}
    transformers.BertConfig(num_hidden_layers=1, quantization_config=quantization).save_pretrained(tmp_path)

    text = " ".join(run(f"hf:{tmp_path}").stdout.split())

    assert "in bf16, not in the checkpoint's own format (quantization_config's quant_method is 'aqlm'" in text


def test_model_that_optimize_does_not_compile_says_so(tmp_path, default_route, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "dense_experts")  # so that something large is left
    sizes = dict(hidden_size=128, intermediate_size=256, intermediate_size_mlp=128, vocab_size=128, head_dim=64)
    heads = dict(num_attention_heads=2, num_key_value_heads=2)
    transformers.Llama4TextConfig(num_hidden_layers=1, **sizes, **heads).save_pretrained(tmp_path)

    result = run(f"hf:{tmp_path}", "--target", "sm90", "--context", 64)

    assert result.exit_code == 0, result.stderr
    assert "does not compile it" in result.stdout and "off  the decode step: " in result.stdout
    shares = [float(row[0][:-1]) for row in rows(result) if row[1:2] == ["aten.bmm"] and row[0].endswith("%")]
    assert len(shares) == 2 and 80 < sum(shares) < 90
    assert max(map(len, result.stdout.splitlines())) <= 120


def test_prefill_gives_each_plain_matmul_its_line(llama, default_route):
    result = run(llama, "--target", "sm90", "--tokens", 2048, "--layers", 1)

    (plain,) = (row for row in rows(result) if row[:2] == ["1", "aten.mm"] and "model.layers.0.self_attn.q_proj" in row)
    assert plain[2].startswith("modeling_llama.py:") and "the prompt's pass after optimize" in result.stdout
    assert "layers.1" not in result.stdout and "q[1, 4, 2048, 64]" in result.stdout


def test_script_that_makes_constants_on_the_meta_device(script):
    path = script("""
        import torch

        def layer(x, w):
            return (x @ w.t())[:, torch.tensor([0, -1], device=x.device)] + torch.tensor(1.5, device=x.device)

        torch.compile(layer)(*torch.empty(2, 8, 64, dtype=torch.bfloat16, device="meta"))
    """)

    result = run(path, "--target", "sm90")

    assert result.exit_code == 0 and "1 routed" in result.stdout, result.stderr


def test_encoder_and_the_default_target(tmp_path):
    transformers.BertConfig(num_hidden_layers=1).save_pretrained(tmp_path)

    result = run(f"hf:{tmp_path}")

    assert result.exit_code == 0 and "Answering for sm" in result.stderr
    assert "q[1, 12, 128, 64]" in result.stdout


@pytest.mark.gpu
def test_check_of_a_model_on_the_gpu(llama, cuda):
    result = run(llama, "--check", "--json", "--fp8", "--layers", 1, "--batch", 16, "--context", 256)

    assert result.exit_code == 0, result.stderr
    checked = json.loads(result.stdout)["checked"]
    assert [(check["op"], check["runs"]) for check in checked] == [(op, 1) for op, *_ in (*FP8_LAYER, *HEAD)], checked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "The script missing.py does not exist."),
        ("some/model", "write hf:some/model"),
        ("empty", "is a folder"),
        ("job.py --target sm9", "--target is 'sm9'; it must be one of sm80"),
        ("job.py --target sm90 --check", "cannot go with --target"),
        ("job.py --html missing/page.html", "its folder is missing"),
        ("job.py --html ./job.py", "would be overwritten"),
        ("hf:", "must be followed by"),
        ("hf:./missing", "does not exist"),
        ("hf:empty", "has no config.json"),
        ("hf:nobody/nothing", "Cannot read the config of the model nobody/nothing"),
        ("hf:unknown", "no_such_type"),
        ("hf:t5", "neither a causal language model nor a text encoder"),
        ("hf:. --batch 0", "'0' is not a whole number of 1 or more"),
        ("hf:. --tokens 9 --context 8", "do not fit"),
        ("hf:. --weights int4 --fp8", "not allowed with"),
        ("hf:. --weights int4 --check", "--weights cannot go with --check"),
        ("hf:. --kv-cache fp8 --target sm80", "needs a target of sm89"),
        ("hf:. --colour", "unrecognized arguments: --colour"),
    ],
)
def test_what_cannot_start_says_why(script, llama, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(script("raise AssertionError('it ran')").parent)
    for folder, config in {"empty": None, "unknown": "no_such_type", "t5": "t5"}.items():
        (tmp_path / folder).mkdir()
        if config:
            (tmp_path / folder / "config.json").write_text(json.dumps({"model_type": config}))

    result = run(*arguments.split())

    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
