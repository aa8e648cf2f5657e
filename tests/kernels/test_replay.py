"""A replay makes the very launches that the launcher would. The launchers run on CPU tensors, and nothing compiles."""

import importlib
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cutlass_ops.kernels.runtime import compiler, dispatch
from cutlass_ops.kernels.runtime.replay import MISS, record
from cutlass_ops.kernels.runtime.target import named_target
from cutlass_ops.kernels.sm90.gemm import dense
from cutlass_ops.kernels.sm90.rows import config as rows
from tests.grouped import grouped_inputs
from tests.helpers import attention_inputs, scaled_mm_inputs
from tests.kernels.cases import BF16, E4M3
from tests.layer import dual_inputs, merged_inputs, quantize_inputs
from tests.prefill import prefill_inputs

CALLS = {
    "scaled_mm": lambda: scaled_mm_inputs(5, 64, 128, "cpu", bias=BF16, residual=BF16, out_scale=0.5),
    "dual_mm": lambda: dual_inputs(5, 64, 128, "cpu", a=E4M3),
    "merged_mm": lambda: merged_inputs(5, (64, 8, 16, 32, 8), 128, "cpu", biases=(BF16, None)),
    "grouped_mm": lambda: grouped_inputs("2Dx3D", [3, 9], "cpu", gather=torch.int64, gated=True, activation="silu"),
    "quantize": lambda: quantize_inputs((2, 3, 256), "cpu", granularity="tensor"),
    "decode_attention": lambda: attention_inputs("cpu", mask=torch.bool, return_lse=True),
    "attention": lambda: prefill_inputs("cpu", heads=40, bias=torch.bool, dropout_p=0.1),
}


@pytest.fixture
def launches(monkeypatch):
    made, target = [], named_target("sm90")
    for name in ("sm90.gemm.dense", "sm90.grouped_mm", "sm90.attention", "common.attention.decode_host"):
        monkeypatch.setattr(importlib.import_module(f"cutlass_ops.kernels.{name}"), "gpu_target", lambda index: target)
    monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: dispatch.kernel_module(op, target).launch)
    monkeypatch.setattr(compiler, "load", lambda spec: lambda arguments, stream: made.append((spec, arguments)))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(dense, "prepare", dense.prepare.__wrapped__)
    monkeypatch.setattr(rows, "_prepare", rows._prepare.__wrapped__)
    return made


def tensors_of(inputs):
    return [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]


def elsewhere(x):
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def launch(*arguments):
    compiler.run(compiler.load("kernel"), -1, arguments)


@pytest.mark.parametrize("op", CALLS)
def test_new_tensors_get_the_launchers_own_arguments(launches, monkeypatch, op):
    module, given = importlib.import_module(f"cutlass_ops.ops.{op}"), CALLS[op]()
    defaults = {"dtype": E4M3, "scales_b": [], "biases": []}
    first = [given.get(each.name, defaults.get(each.name, each.default_value)) for each in module.OP._schema.arguments]
    second = tree_map_only(torch.Tensor, elsewhere, first)
    module._run(*first)
    _, replay = record(lambda: module._run(*first), tensors_of(first))
    kept = {}  # Both runs below get the same scratch and outputs.

    def allocate(real, *shape, **options):
        fresh = real(*shape, **options)
        return kept.setdefault((fresh.shape, fresh.dtype), fresh)

    for name in ("empty", "zeros"):
        monkeypatch.setattr(torch, name, partial(allocate, getattr(torch, name)))
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, shape, dtype=None: torch.empty(shape, dtype=dtype or x.dtype)
    )

    launches.clear()
    expected_result, expected = module._run(*second), list(launches)
    launches.clear()
    result = replay(*tensors_of(second))

    assert expected and launches == expected
    assert [x.data_ptr() for x in tree_leaves(result)] == [x.data_ptr() for x in tree_leaves(expected_result)]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, other: launch(x.clone().data_ptr()),
        lambda x, other: (x.zero_(), launch(x.data_ptr()))[1],
        lambda x, other: launch(other.data_ptr()),
        lambda x, other: (launch(x.data_ptr()), x[1:])[1],
        lambda x, other: None,
    ],
    ids=["a copy", "a write", "an unknown address", "a view returned", "no launch"],
)
def test_a_call_that_does_more_is_not_replayed(launches, call):
    x, other = torch.ones(8), torch.ones(8)

    assert record(lambda: call(x, other), [x])[1] is None


def test_another_alignment_is_a_miss(launches):
    x = torch.ones(16)
    _, replay = record(lambda: launch(x.data_ptr()), [x[:8]])
    launches.clear()

    assert replay(x[1:9]) is MISS and not launches
    assert replay(x[4:12]) is None and launches == [("kernel", (x[4:].data_ptr(),))]


def test_tensors_that_overlapped_must_keep_their_distance(launches):
    x, y = torch.ones(4, 8), torch.ones(4, 8)
    _, replay = record(lambda: launch(x[:, 4:].data_ptr()), x.chunk(2, 1))

    assert replay(x[:, :4], y[:, 4:]) is MISS
    assert replay(*y.chunk(2, 1)) is None and launches[-1] == ("kernel", (y[:, 4:].data_ptr(),))
