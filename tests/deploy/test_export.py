"""Models that call our ops, through torch.export."""

import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import cutlass_ops
from cutlass_ops.lowering.patches import aot_dtypes
from tests.deploy.calls import CALLS, op_of, tensors_in
from tests.helpers import BF16, same_bits

CALL_OF_AN_OP = "aoti_torch_proxy_executor_call_function"
# Each call, with the inputs whose first dimension is the number of rows or sequences.
BY_ROW = {
    "mm": ("a", "residual"),
    "scaled_mm": ("a", "scale_a", "residual"),
    "scaled_mm-zero-point": ("a", "scale_a", "azp"),
    "scaled_mm-blocks": ("a", "scale_a"),
    "dual_mm": ("a", "scale_a"),
    "merged_mm": ("a", "scale_a"),
    "mixed_mm-int4": ("a",),
    "grouped_mm-interleaved": ("gather", "row_weight"),
    "grouped_mm-list": ("a", "scale_a"),
    "quantize-norm": ("x",),
    "rms_norm": ("x",),
    "decode_attention": ("q", "k", "v", "seqlens", "mask"),
    "decode_attention-paged": ("q", "seqlens", "page_table"),
    "attention": ("q", "k", "v", "seqlens", "bias"),
}


class Calling(nn.Module):
    def __init__(self, function, fixed):
        super().__init__()
        self.function, self.fixed = function, fixed

    def forward(self, inputs):
        return self.function(**inputs, **self.fixed)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def our_ops(program):
    return [node.target._opname for node in program.graph.nodes if str(node.target).startswith("cutlass_ops.")]


def assert_same(results, expected):
    for result, wanted in zip(tensors_in(results), tensors_in(expected), strict=True):
        assert same_bits(result, wanted)


@pytest.mark.parametrize("call", BY_ROW)
def test_every_op_is_saved_and_loaded_with_any_number_of_rows(device, call):
    given = tree_map_only(torch.Tensor, lambda x: x.to(device), CALLS[call][0]())
    inputs = {name: x for name, x in given.items() if tensors_in(x)}
    model = Calling(op_of(call), {name: x for name, x in given.items() if name not in inputs})
    shapes = {
        name: tree_map_only(torch.Tensor, lambda _, name=name: {0: Dim.DYNAMIC} if name in BY_ROW[call] else None, x)
        for name, x in inputs.items()
    }

    program = saved_and_loaded(torch.export.export(model, (inputs,), dynamic_shapes=(shapes,)))

    assert len(our_ops(program)) == 1
    doubled = {name: tree_map_only(torch.Tensor, lambda x: torch.cat([x, x]), inputs[name]) for name in BY_ROW[call]}
    loaded = program.module()
    for each in (inputs, inputs | doubled):
        assert_same(loaded(each), model(each))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = cutlass_ops.MixedLinear.from_linear(nn.Linear(128, 32, dtype=BF16), symmetric=False)
        bare = cutlass_ops.MixedLinear.from_linear(nn.Linear(32, 16), bits=8, group_size=None).weight
        order = torch.randperm(32, dtype=torch.int32)
        self.packed = cutlass_ops.PackedWeight(bare.data, bare.scales, None, order, k=32, bits=8, signed=True)
        self.plain = nn.Linear(16, 16, bias=False, dtype=BF16)

    def forward(self, x):
        return self.plain(cutlass_ops.mixed_mm(self.linear(x), self.packed))


@pytest.mark.parametrize("strict", [False, True])
def test_packed_weights_are_saved_with_the_program(device, strict):
    model = Layers().to(device)
    example, other = (torch.randn(*shape, 128, device=device, dtype=BF16) for shape in ((2, 3), (1, 5)))

    exported = torch.export.export(model, (example,), dynamic_shapes=({0: Dim("b"), 1: Dim("s")},), strict=strict)
    program = saved_and_loaded(exported)

    assert our_ops(program) == ["mixed_mm"] * 2
    assert_same(program.module()(other), model(other))


@torch.no_grad()
def aot_wrapper(model, *inputs):
    """The C++ that AOTInductor writes. Building it would take a minute."""
    program = torch.export.export(model, inputs)
    with mock.patch("torch._inductor.codecache.AotCodeCompiler.compile", return_value="model.so") as build:
        torch._inductor.aot_compile(program.module(), inputs)
    return build.call_args.args[1]


def test_under_aotinductor_the_pass_steps_aside_and_calls_by_hand_stay(monkeypatch, request):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    cutlass_ops.enable()
    request.addfinalizer(cutlass_ops.disable)

    with cutlass_ops.record() as report:
        code = aot_wrapper(Layers(), torch.randn(4, 128, dtype=BF16))

    (skipped,) = report.skipped
    assert skipped.op == "aten.mm" and "AOTInductor is on" in skipped.reason
    assert [(call.op, call.replaces) for call in report.rewrites] == [("mixed_mm", None)] * 2
    assert code.count(CALL_OF_AN_OP) == 2


def test_an_aotinductor_that_would_misread_a_dtype_is_refused():
    model, inputs = Calling(cutlass_ops.scaled_mm, {"out_dtype": torch.float16}), CALLS["scaled_mm"][0]()

    if aot_dtypes.ARE_MISREAD:
        with pytest.raises(Exception, match=r"would pass cutlass_ops\.scaled_mm the wrong out_dtype; use torch 2\.14"):
            aot_wrapper(model, inputs)
    else:
        assert aot_wrapper(model, inputs).count(CALL_OF_AN_OP) == 1
