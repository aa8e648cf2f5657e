"""The rules that all ops keep. A new op adds its rows to CALLS."""

import functools
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from tests import layer, mixed
from tests.card import FAMILY
from tests.grouped import FEW, FUSED, MANY, grouped_inputs, grouped_oracle
from tests.helpers import (
    BF16,
    E4M3,
    assert_matches,
    assert_passes_opcheck,
    attention_inputs,
    attention_oracle,
    capture,
    kernels_launched,
    reversed_strides,
    same_bits,
    scaled_mm_inputs,
    scaled_mm_oracle,
)
from tests.prefill import prefill_inputs, prefill_oracle


@dataclass
class Call:
    op: str
    make: Callable  # (device, seed, growth) -> inputs; growth multiplies the number of rows
    oracle: Callable  # inputs -> one Expected for each output
    refused: str | None  # an input whose gradient the op refuses

    def inputs(self, device, seed=0, growth=1):
        return self.make(device, seed, growth)

    def __call__(self, inputs):
        result = getattr(cutlass_ops, self.op)(**inputs)
        return result if isinstance(result, tuple) else (result,)

    def check(self, results, inputs):
        for result, expected in zip(results, self.oracle(**inputs), strict=True):
            assert_matches(result, expected)


def matmul(m, n, k):
    def make(device, seed, growth):
        return scaled_mm_inputs(m, n * growth, k, device, seed=seed, bias=BF16, activation="silu", residual=BF16)

    return Call("scaled_mm", make, lambda **inputs: (scaled_mm_oracle(**inputs),), "residual")


def experts(sizes):
    def make(device, seed, growth):
        rotated = [size * growth for size in sizes[seed:] + sizes[:seed]]
        return grouped_inputs("2Dx3D", rotated, device, seed=seed, **FUSED)

    return Call("grouped_mm", make, lambda **inputs: (grouped_oracle(**inputs),), "a")


def attention(**options):
    def make(device, seed, growth):
        lengths = [(2000 - 777 * seed) % 2001, 1 + 300 * seed, 900] * growth
        return attention_inputs(device, lengths=lengths, capacity=2000, seed=seed, return_lse=True, **options)

    return Call("decode_attention", make, attention_oracle, "q")


def prefill(**options):
    def make(device, seed, growth):
        lengths = [300 - 77 * seed, 1 + 90 * seed, 200] * growth
        return prefill_inputs(device, lengths=lengths, queries=70 * growth, seed=seed, return_lse=True, **options)

    return Call("attention", make, prefill_oracle, None)


def plain_matmul(m, k):
    def make(device, seed, growth):
        return layer.mm_inputs(m * growth, 272, k, device, seed=seed, bias=BF16, activation="silu", residual=BF16)

    return Call("mm", make, lambda **inputs: (layer.mm_oracle(**inputs),), None)


def dual(m, k, **options):
    def make(device, seed, growth):
        return layer.dual_inputs(m * growth, 272, k, device, seed=seed, a=E4M3, **options)

    return Call("dual_mm", make, lambda **inputs: (layer.dual_oracle(**inputs),), "bias1")


def merged(m, k):
    def make(device, seed, growth):
        return layer.merged_inputs(m * growth, (272, 64, 80), k, device, seed=seed, a=E4M3, biases=(None, BF16))

    return Call("merged_mm", make, lambda **inputs: (layer.merged_oracle(**inputs),), "scale_a")


def quantization(m, k, **options):
    def make(device, seed, growth):
        return layer.quantize_inputs((m * growth, k), device, seed=seed, **options)

    return Call("quantize", make, layer.quantize_oracle, "x")


def norm(m, k):
    def make(device, seed, growth):
        return layer.rms_norm_inputs((m * growth, k), device, seed=seed, eps=1e-5)

    return Call("rms_norm", make, lambda **inputs: (layer.rms_norm_oracle(**inputs),), "weight")


def packed_matmul(m, k):
    def make(device, seed, growth):
        return mixed.public_arguments(mixed.mixed_inputs(m * growth, 272, k, device, seed=seed))

    def oracle(a, weight, **options):
        return (mixed.mixed_oracle(a, weight.unpack(), weight.scales, weight.bits, **options),)

    return Call("mixed_mm", make, oracle, "a")


CALLS = {
    "scaled_mm-few-rows": matmul(7, 272, 528),
    "scaled_mm-split-k": matmul(7, 128, 8192),
    "scaled_mm-many-rows": matmul(300, 272, 528),
    "grouped_mm-few-rows": experts(FEW),
    "grouped_mm-many-rows": experts(MANY),
    "decode_attention-dense": attention(),
    "decode_attention-masked": attention(mask=torch.bool),
    "decode_attention-paged-split": attention(page_size=16, num_splits=5),
    "attention-masked": prefill(bias=torch.bool),
    "attention-paged": prefill(page_size=16, causal=True),
    "mm-few-rows": plain_matmul(7, 400),
    "mm-split-k": plain_matmul(7, 8192),
    "mm-many-rows": plain_matmul(300, 400),
    "dual_mm-few-rows": dual(7, 400),
    "dual_mm-split-k": dual(7, 8192),
    "dual_mm-many-rows": dual(300, 400),
    "dual_mm-batched-blockwise": dual(7, 400, scales="block", batches=((5,), (), (5,))),
    "merged_mm-few-rows": merged(7, 400),
    "merged_mm-split-k": merged(7, 8192),
    "merged_mm-many-rows": merged(300, 400),
    "quantize-row-norm": quantization(7, 400, norm_weight=BF16, eps=1e-5),
    "quantize-tensor": quantization(300, 4096, granularity="tensor"),
    "quantize-block": quantization(7, 400, granularity="block"),
    "rms_norm": norm(7, 400),
    "mixed_mm-split-k": packed_matmul(7, 8192),
    "mixed_mm-many-rows": packed_matmul(300, 384),
}
ONE_OF_EACH = [
    "scaled_mm-few-rows",
    "decode_attention-masked",
    "attention-masked",
    "mm-few-rows",
    "dual_mm-batched-blockwise",
    "merged_mm-few-rows",
    "quantize-row-norm",
    "rms_norm",
]


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture(params=ONE_OF_EACH)
def one_call(request):
    """One call of each op, for the rules that do not depend on which kernel runs."""
    return CALLS[request.param]


def tensors(inputs):
    opened = tree_map_only(torch.nn.Module, lambda weight: list(weight.buffers()), inputs)
    return [leaf for leaf in tree_leaves(opened) if torch.is_tensor(leaf)]


def overwrite(inputs, new):
    for tensor, values in zip(tensors(inputs), tensors(new), strict=True):
        tensor.copy_(values)


def test_opcheck(device, one_call):
    assert_passes_opcheck(getattr(torch.ops.cutlass_ops, one_call.op).default, one_call.inputs(device))


def test_opcheck_of_attention_with_dropout(device):
    assert_passes_opcheck(torch.ops.cutlass_ops.attention.default, prefill_inputs(device, dropout_p=0.2))


def test_the_fake_has_the_real_strides_whatever_the_inputs_have(device, one_call):
    inputs = tree_map_only(torch.Tensor, reversed_strides, one_call.inputs(device))
    real = one_call(inputs)
    with FakeTensorMode() as mode:
        fake = one_call(tree_map_only(torch.Tensor, mode.from_tensor, inputs))
    assert [(x.shape, x.stride(), x.dtype) for x in fake] == [(x.shape, x.stride(), x.dtype) for x in real]
    one_call.check(real, inputs)


def test_traces_once_for_any_size(device, one_call):
    torch.compiler.reset()
    compiled = torch.compile(getattr(cutlass_ops, one_call.op), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for growth in (1, 2, 3):
            inputs = one_call.inputs(device, growth=growth)
            result = compiled(**inputs)
            assert same_bits(result if isinstance(result, tuple) else (result,), one_call(inputs))


def test_inputs_are_left_alone_and_every_run_gives_the_same_bits(device, call):
    inputs = call.inputs(device)
    runs = [call(inputs) for _ in range(30 if device == "cuda" else 2)]
    assert all(same_bits(run, runs[0]) for run in runs)
    assert same_bits(tuple(tensors(inputs)), tuple(tensors(call.inputs(device))))


@pytest.mark.parametrize("mode", ["autocast", "inference_mode"])
def test_ambient_modes_change_nothing(device, one_call, mode):
    inputs = one_call.inputs(device)
    with torch.autocast(device, torch.float16) if mode == "autocast" else torch.inference_mode():
        result = one_call(inputs)
    assert same_bits(result, one_call(inputs))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if CALLS[name].refused])
def test_the_forward_runs_and_a_gradient_is_refused(device, name, compiled):
    one_call = CALLS[name]
    torch.compiler.reset()
    inputs = one_call.inputs(device)
    expected = one_call(inputs)[0]
    inputs[one_call.refused].requires_grad_()
    function = getattr(cutlass_ops, one_call.op)
    result = (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(**inputs)
    out = result[0] if isinstance(result, tuple) else result
    assert same_bits(out.detach(), expected)
    with pytest.raises(RuntimeError, match=f"cutlass_ops.{one_call.op} (on FP8 operands )?has no backward"):
        out.float().sum().backward()
    with torch.no_grad():
        assert not one_call(inputs)[0].requires_grad


@pytest.mark.parametrize("family", ["cute", "triton"])
def test_a_forced_family_raises_where_it_cannot_run(one_call, family, monkeypatch):
    inputs = one_call.inputs("cpu")
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match=f"CUTLASS_OPS_KERNELS is {family}, but"):
        one_call(inputs)


def test_an_unknown_family_raises(one_call, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "fastest")
    with pytest.raises(ValueError, match="CUTLASS_OPS_KERNELS is 'fastest'; it must be one of auto, cute"):
        one_call(one_call.inputs("cpu"))


def test_importing_and_running_on_the_cpu_loads_no_compiler():
    script = (
        "import sys, cutlass_ops\n"
        "from tests import helpers\n"
        "cutlass_ops.scaled_mm(**helpers.scaled_mm_inputs(2, 16, 16, 'cpu'))\n"
        "cutlass_ops.decode_attention(**helpers.attention_inputs('cpu'))\n"
        "print([name for name in ('cutlass', 'tvm_ffi', 'torch._inductor.compile_fx') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("family, runs_ours", [("auto", True), (FAMILY, True), ("reference", False)])
def test_the_family_decides_which_kernels_run(cuda, one_call, family, runs_ours, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    inputs = one_call.inputs(cuda)
    one_call.check(one_call(inputs), inputs)
    names = kernels_launched(functools.partial(one_call, inputs))
    assert names
    assert any("cutlass_ops" in name for name in names) == runs_ours, names


@pytest.mark.gpu
def test_graph_replays_see_changed_inputs(cuda, call):
    inputs = call.inputs(cuda)
    graph, results = capture(lambda: call(inputs))
    for seed in (1, 2, 3):
        overwrite(inputs, call.inputs(cuda, seed))
        graph.replay()
        call.check(results, inputs)
        assert same_bits(results, call(inputs))


@pytest.mark.gpu
def test_a_graph_outlives_a_larger_call(cuda, call):
    inputs = call.inputs(cuda)
    graph, results = capture(lambda: call(inputs))
    call(call.inputs(cuda, growth=8))
    # Takes over any block that was freed, as a workspace that grew would be.
    squatters = [torch.full((2**power,), 7, dtype=torch.uint8, device=cuda) for power in range(9, 25) for _ in range(4)]
    graph.replay()
    call.check(results, inputs)
    assert all((squatter == 7).all() for squatter in squatters)


@pytest.mark.gpu
def test_scratch_memory_may_hold_anything(cuda, call):
    inputs = call.inputs(cuda)
    expected = call(inputs)
    for byte in (0xFF, 0x01):
        freed = [
            torch.full((2**power,), byte, dtype=torch.uint8, device=cuda) for power in range(9, 25) for _ in range(4)
        ]
        del freed
        assert same_bits(call(inputs), expected)


@pytest.mark.gpu
def test_runs_on_the_current_stream(cuda, call):
    inputs, new = call.inputs(cuda), call.inputs(cuda, seed=1)
    call(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the kernel would run before its inputs change.
        overwrite(inputs, new)
        results = call(inputs)
    torch.cuda.synchronize()
    call.check(results, new)


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphs"])
def test_streams_that_run_at_once_share_nothing(cuda, call, graphed):
    batches = [call.inputs(cuda, seed) for seed in range(3)]
    expected = [call(inputs) for inputs in batches]
    jobs = [lambda inputs=inputs: [call(inputs) for _ in range(10)] for inputs in batches]
    captured = [capture(job) for job in jobs] if graphed else None
    torch.cuda._sleep(50_000_000)  # Holds the streams back until all have their work.
    outputs = []
    for index, job in enumerate(jobs):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if graphed:
                captured[index][0].replay()
            outputs.append(captured[index][1] if graphed else job())
    torch.cuda.synchronize()
    assert all(same_bits(run, wanted) for runs, wanted in zip(outputs, expected, strict=True) for run in runs)
