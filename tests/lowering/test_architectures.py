"""`generate()` on each architecture, against stock, and the table in docs/models.md."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
from transformers import CompileConfig

import cutlass_ops
from tests.lowering.architectures import CONFIGS, WINDOW, WITH_EXPERTS, build, generate, inputs_for
from tests.lowering.helpers import without_codegen, worst_row_error

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")

# On a GPU, some releases of transformers switch from the first to the second for decoding.
EXPERTS = ("grouped_mm", "batched_mm")
CASES = [(name, experts) for name in CONFIGS for experts in (EXPERTS if name in WITH_EXPERTS else [None])]
WITH_CODEGEN = [("Gemma 2", None), ("gpt-oss", "batched_mm")]
WITH_OWN_TESTS = ("Llama 4", "Qwen3.5")  # of the default route, in test_dense_experts.py and test_delta_net.py
# What only the one form of experts has.
BOOKKEEPING = {"weight gather", "sentinel mask", "row weight"}
ATTENTIONS = {"decode_attention", "latent_attention"}


def documented():
    """For each model in the table: what is folded into attention and into experts, and the other ops."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    lines = page[page.index("| model | folded") :].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {
        name: [set(re.findall("`(.+?)`", cell)) for cell in cells]
        for names, *cells in rows
        for name in names.split(", ")
    }


def observed(report):
    def folded_into(*ops):
        return {name for call in report.rewrites if call.op in ops for name in call.folded} - BOOKKEEPING

    others = {call.op for call in report.rewrites} - {*ATTENTIONS, "grouped_mm"}
    return [folded_into(*ATTENTIONS), folded_into("grouped_mm"), others]


def assert_every_layer_is_routed(model, name, report):
    config = model.config
    layers = report.graphs * (config.decoder_layers if config.is_encoder_decoder else config.num_hidden_layers)
    layers -= report.graphs * (getattr(config, "layer_types", None) or []).count("linear_attention")
    ops = [call.op for call in report.rewrites]
    assert sum(map(ops.count, ATTENTIONS)) == layers * (2 if config.is_encoder_decoder else 1) > 0
    assert ops.count("grouped_mm") == layers * (2 if name in (*WITH_EXPERTS, "Llama 4") else 0)
    # The rotary embedding has a `bmm` of its own, in float32.
    assert not re.search(r'"bf16.* = torch.ops.aten.bmm\.|aten\.(_grouped_mm|_scaled_dot_product\w+)\.', report.after)


def generate_and_check(name, experts, device, mode):
    """Checks that the compiled steps are about as close to a float32 run as stock's are."""
    model = build(name, experts, device)
    inputs, tokens = inputs_for(model)
    precise = copy.deepcopy(model).float()
    if experts:
        precise.set_experts_implementation("eager")
    exact, stock = (generate(each, inputs, tokens) for each in (precise, model))
    compile_config = CompileConfig(backend="cutlass_ops", mode=mode, fullgraph=True)
    compile_config._compile_all_devices = True

    with cutlass_ops.record() as report:
        ours = generate(model, inputs, tokens, cache_implementation="static", compile_config=compile_config)

    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)
    assert_every_layer_is_routed(model, name, report)
    if "sliding_window" in CONFIGS[name][1]:
        assert report.graphs == 2  # up to the end of the window, and past it
        assert WINDOW in {call.shapes["k"][2] for call in report.rewrites if "k" in call.shapes}
    return report


def test_every_model_is_in_the_table():
    assert list(documented()) == list(CONFIGS)


@pytest.mark.parametrize(("name", "experts"), CASES)
def test_generate(name, experts):
    with contextlib.nullcontext() if (name, experts) in WITH_CODEGEN else without_codegen():
        report = generate_and_check(name, experts, "cpu", "default")

    assert not report.skipped
    assert observed(report) == documented()[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_generate_on_our_kernels(name, cuda, monkeypatch):
    # The dense layers stay on stock, which saves compiling a kernel for each of their epilogues.
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mm,dual_mm,merged_mm,norm")
    if name == "DeepSeek-V3":  # Its attention has a Triton kernel alone.
        monkeypatch.delenv("CUTLASS_OPS_KERNELS")

    report = generate_and_check(name, "grouped_mm" if name in WITH_EXPERTS else None, cuda, "reduce-overhead")

    assert observed(report)[:2] == documented()[name][:2]
    assert all(call.kernel != "reference" for call in report.rewrites)


class FirstStep(Exception):
    """Stops `generate()` at its first decode step."""


def first_step(model):
    def stop(module, args, kwargs):
        calls.append(kwargs)
        if len(calls) == 2:
            raise FirstStep

    calls = []
    with model.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(FirstStep):
        generate(model, *inputs_for(model), cache_implementation="static")
    return calls[1]


@pytest.mark.parametrize(
    ("name", "tuning"),
    [*((name, False) for name in CONFIGS if name not in WITH_OWN_TESTS), ("Mixtral", True), ("gpt-oss", True)],
)
def test_default_route_on_an_h100(name, tuning, default_route):
    """Under that tuning, as with torchao or max-autotune, a `bmm` of one row comes as a product and a sum."""
    model = build(name, "batched_mm" if name in WITH_EXPERTS else None)

    with torch.no_grad(), torch._inductor.config.patch(coordinate_descent_tuning=tuning):
        report = cutlass_ops.explain(model, **first_step(model), target="sm90")

    assert "cuda:0" in report.after and not report.skipped
    tiles = [call.kernel.split("_")[2].rpartition("x")[0] for call in report.rewrites if call.op == "grouped_mm"]
    assert tiles[:2] in ([], ["8x128", "8x64"])  # A gated tile holds both sides.
    assert_every_layer_is_routed(model, name, report)
    assert observed(report) == documented()[name]
