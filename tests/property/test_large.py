"""Tensors past 2^31 elements, and the limits beyond which a call is refused.

A large call is a small one repeated, with a period that is no power of two, so an offset that wraps reads other values.
On a CPU the same is done with a few repeats, which tests the test.
"""

from dataclasses import dataclass

import pytest
import torch
from filelock import FileLock
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from cutlass_ops.kernels.runtime.limits import MAX_COUNT, MAX_KEYS, MAX_SIZE, MAX_TOKENS
from cutlass_ops.lowering import routing
from cutlass_ops.ops import attention, decode_attention, grouped_mm
from tests import grouped, layer, mixed
from tests.helpers import (
    BF16,
    E4M3,
    FP32,
    INT8,
    INT32,
    assert_matches,
    assert_refused,
    attention_inputs,
    attention_oracle,
    bits,
    scaled_mm_inputs,
    scaled_mm_oracle,
)
from tests.prefill import prefill_inputs, prefill_oracle

PERIOD = 17 * 16


@dataclass
class Repeated:
    """`dims` has the dimension along which each input repeats, and `out_dim` that of the results."""

    function: object
    make: object
    oracle: object
    dims: dict
    out_dim: int = 0


def _mixed_mm(a, **weight):
    return cutlass_ops.mixed_mm(a, mixed.packed(weight))


def _many_experts(a, b, offs, **rest):
    """Each repeat of the offsets goes on where the one before ended."""
    ends = offs.view(-1, 3)
    ends = ends + torch.arange(len(ends), device=offs.device, dtype=INT32)[:, None] * ends[0, -1]
    return cutlass_ops.grouped_mm(a, b, ends.flatten(), **rest)


def _gather_from_the_end(a, b, offs, gather, **rest):
    return cutlass_ops.grouped_mm(a, b, offs, gather=gather + len(a) - 7, **rest)


def _wide_queries():
    return prefill_inputs("cpu", batch=3, heads=2, kv_heads=1, queries=128, capacity=16, return_lse=True)


LARGE = {
    "scaled_mm-rows": Repeated(
        cutlass_ops.scaled_mm, lambda: scaled_mm_inputs(PERIOD, 256, 256, "cpu", out_dtype=E4M3), scaled_mm_oracle,
        dict(a=0, scale_a=0),
    ),
    "scaled_mm-columns": Repeated(
        cutlass_ops.scaled_mm, lambda: scaled_mm_inputs(5, PERIOD, 256, "cpu", a=INT8, b=INT8, bias=BF16),
        scaled_mm_oracle, dict(b=1, scale_b=1, bias=0), out_dim=1,
    ),
    "mm-residual": Repeated(
        cutlass_ops.mm, lambda: layer.mm_inputs(PERIOD, 128, 16, "cpu", residual=BF16), layer.mm_oracle,
        dict(a=0, residual=0),
    ),
    "dual_mm-batch": Repeated(
        cutlass_ops.dual_mm,
        lambda: layer.dual_inputs(9, 128, 128, "cpu", a=E4M3, batches=((3,),) * 3, biases=(None, None)),
        layer.dual_oracle, dict(a=0, b0=0, b1=0, scale_a=0, scale_b0=0, scale_b1=0),
    ),
    "merged_mm-rows": Repeated(
        cutlass_ops.merged_mm, lambda: layer.merged_inputs(PERIOD, (128, 112, 16), 256, "cpu", a=E4M3),
        layer.merged_oracle, dict(a=0, scale_a=0),
    ),
    "mixed_mm-columns": Repeated(
        _mixed_mm, lambda: mixed.mixed_inputs(5, PERIOD, 512, "cpu", bits=8), mixed.mixed_oracle,
        dict(q=1, scales=1), out_dim=1,
    ),
    "grouped_mm-experts": Repeated(
        _many_experts, lambda: grouped.grouped_inputs("2Dx3D", [5, 0, 2], "cpu", tail=0, n=512, k=512, a=E4M3),
        grouped.grouped_oracle, dict(a=0, b=0, offs=0, scale_a=0, scale_b=0),
    ),
    "grouped_mm-gather": Repeated(
        _gather_from_the_end,
        lambda: grouped.grouped_inputs("2Dx3D", [5, 0, 10], "cpu", tail=0, k=512, a=E4M3, gather=INT32),
        grouped.grouped_oracle, dict(a=0, scale_a=0),
    ),
    "grouped_mm-list": Repeated(
        cutlass_ops.grouped_mm, lambda: grouped.list_inputs([(PERIOD, 256, 256)], "cpu", a=E4M3), grouped.list_oracle,
        dict(a=0, scale_a=0),
    ),
    "quantize": Repeated(
        cutlass_ops.quantize, lambda: layer.quantize_inputs((7, 1000), "cpu", granularity="block"),
        layer.quantize_oracle, dict(x=0),
    ),
    "rms_norm": Repeated(
        cutlass_ops.rms_norm, lambda: layer.rms_norm_inputs((7, 1000), "cpu"), layer.rms_norm_oracle, dict(x=0)
    ),
    "decode_attention-batch": Repeated(
        cutlass_ops.decode_attention,
        lambda: attention_inputs(
            "cpu", heads=2, kv_heads=1, capacity=256, cache=E4M3, lengths=[256, 3, 130], mask=torch.bool,
            return_lse=True,
        ),
        attention_oracle, dict(q=0, k=0, v=0, seqlens=0, mask=0),
    ),
    "attention-batch": Repeated(cutlass_ops.attention, _wide_queries, prefill_oracle, dict(q=0, k=0, v=0)),
}  # fmt: skip


def repeat(tensor, dim, times):
    """The repeats lie one after the other in memory, and each keeps its layout."""
    first = tensor.movedim(dim, 0)
    order = [0, *sorted(range(1, tensor.ndim), key=first.stride, reverse=True)]
    dense = bits(first).permute(order)
    repeated = dense.expand(times, *dense.shape).contiguous().flatten(0, 1).view(tensor.dtype)
    return repeated.permute([order.index(each) for each in range(tensor.ndim)]).movedim(0, dim)


@pytest.fixture
def one_at_a_time(tmp_path_factory):
    """Each takes up to 10 GB of the GPU's memory."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large.lock"):
        yield
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


@pytest.mark.parametrize("name", LARGE)
def test_past_2_to_the_31_elements(device, one_at_a_time, name):
    call = LARGE[name]
    small = call.make()
    expected = tree_leaves(call.oracle(**small))
    period = max(x.numel() for x in tree_leaves([small[each] for each in call.dims]))
    boundary = 2**31 // period if device == "cuda" else 2  # the repeat that holds that element
    times, inputs = boundary + 3, layer.on(device, small)
    for each, dim in call.dims.items():
        inputs[each] = tree_map_only(torch.Tensor, lambda x, dim=dim: repeat(x, dim, times), inputs[each])

    results = tree_leaves(call.function(**inputs))

    for result, wanted in zip(results, expected, strict=True):
        parts = result.unflatten(call.out_dim, (-1, wanted.value.shape[call.out_dim])).movedim(call.out_dim, 0)
        assert len(parts) == (1 if "gather" in inputs else times)
        for index in {0, len(parts) // 2, *range(len(parts))[-4:]}:
            assert_matches(parts[index].cpu(), wanted, f"repeat {index} of {times}")


def fake(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def _cache(queries=1, keys=64, batch=1, heads=1, **options):
    return dict(q=fake(batch, heads, queries, 8), **dict.fromkeys("kv", fake(batch, heads, keys, 8)), **options)


def _pages(pool):
    table = dict(seqlens=fake(1, dtype=INT32), page_table=fake(1, 1, dtype=INT32))
    return _cache() | dict.fromkeys("kv", fake(pool, 1, 1, 8)) | table


def _fp8(m, n, k):
    one = fake(dtype=FP32)
    return dict(a=fake(m, k, dtype=E4M3), b=fake(k, n, dtype=E4M3), scale_a=one, scale_b=one)


def _packed(m, n):
    weight = cutlass_ops.PackedWeight(fake(n, 8, dtype=INT8), fake(1, n), k=8, bits=8, signed=True)
    return dict(a=fake(m, 8), weight=weight)


# The op, the argument that is named, the largest size, and the arguments for a size.
LIMITS = [
    ("scaled_mm", "a", MAX_SIZE, lambda size: _fp8(size, 8, 8)),
    ("scaled_mm", "b", MAX_SIZE, lambda size: _fp8(8, size, 8)),
    ("scaled_mm", "a", MAX_SIZE, lambda size: _fp8(8, 8, size)),
    ("mm", "a", MAX_SIZE, lambda size: dict(a=fake(size, 8), b=fake(8, 8))),
    ("mm", "b", MAX_SIZE, lambda size: dict(a=fake(8, 8), b=fake(8, size))),
    ("dual_mm", "b1", MAX_SIZE, lambda size: dict(a=fake(8, 8), b0=fake(8, 1), b1=fake(8, size))),
    ("dual_mm", "a", MAX_SIZE // 4, lambda size: dict(a=fake(size, 4, 8), b0=fake(8, 8), b1=fake(8, 8))),
    ("merged_mm", "a", MAX_SIZE, lambda size: dict(a=fake(size, 8), bs=[fake(8, 8)])),
    ("merged_mm", "bs", MAX_SIZE // 2, lambda size: dict(a=fake(8, 8), bs=[fake(8, size)] * 2)),
    ("mixed_mm", "a", MAX_SIZE, lambda size: _packed(size, 8)),
    ("mixed_mm", "weight", MAX_SIZE, lambda size: _packed(8, size)),
    ("grouped_mm", "a", MAX_SIZE, lambda size: dict(a=fake(size, 1, 8), b=fake(size, 8, 8))),
    ("grouped_mm", "b", MAX_SIZE, lambda size: dict(a=fake(2, 1, 8), b=fake(2, 8, size))),
    ("grouped_mm", "offs", MAX_SIZE, lambda size: dict(a=fake(1, 8), b=fake(8, 8), offs=fake(size, dtype=INT32))),
    (
        "grouped_mm", "gather", MAX_SIZE,
        lambda size: dict(a=fake(1, 8), b=fake(1, 8, 8), offs=fake(1, dtype=INT32), gather=fake(size, dtype=INT32)),
    ),
    ("grouped_mm", "b[1]", MAX_SIZE, lambda size: dict(a=[fake(1, 8)] * 2, b=[fake(8, 8), fake(8, size)])),
    ("quantize", "x", MAX_SIZE, lambda size: dict(x=fake(2, size))),
    ("rms_norm", "x", MAX_SIZE, lambda size: dict(x=fake(2, size), weight=fake(size))),
    ("decode_attention", "k", MAX_KEYS, lambda size: _cache(keys=size)),
    ("decode_attention", "k", MAX_KEYS, _pages),
    ("decode_attention", "k", MAX_COUNT // 2**14, lambda size: _cache(keys=2**20, batch=size)),
    ("decode_attention", "q", MAX_COUNT // 256, lambda size: _cache(batch=size, num_splits=256)),
    ("decode_attention", "q", MAX_COUNT // 16, lambda size: _cache(queries=16, batch=size)),
    ("attention", "k", MAX_TOKENS - 100, lambda size: _cache(queries=100, keys=size)),
    ("attention", "k", MAX_KEYS, _pages),
    ("attention", "q", MAX_COUNT // 2**20, lambda size: _cache(queries=2**20, heads=size)),
    ("attention", "bias", 2**21, lambda size: _cache(queries=size, keys=2**21, bias=fake(size, 2**21))),
]  # fmt: skip


@pytest.mark.parametrize("op, name, limit, inputs", LIMITS, ids=[f"{op}-{name}" for op, name, *_ in LIMITS])
def test_a_size_is_taken_up_to_its_limit_and_refused_beyond(op, name, limit, inputs):
    function = getattr(cutlass_ops, op)
    with FakeTensorMode():
        assert tree_leaves(function(**inputs(limit)))[0].numel()
        assert_refused(function, inputs(limit + 1), name, ValueError, "at most")


def test_the_refusal_comes_before_the_result_is_allocated(device):
    one = torch.zeros(1, 1, dtype=BF16, device=device)
    inputs = dict(a=one.expand(MAX_SIZE + 1, 1), b=one.expand(1, MAX_SIZE))

    assert_refused(cutlass_ops.mm, inputs, "a", ValueError, str(MAX_SIZE))


def test_sizes_that_were_symbolic_are_refused_when_the_kernel_is_to_run():
    with FakeTensorMode():
        for module in (attention, decode_attention):
            inputs = _cache(keys=MAX_KEYS + 1)
            assert_refused(module.OPERATOR.run_into, dict(out=inputs["q"], **inputs), "k", ValueError, "at most")
        a = fake(MAX_SIZE + 1, 1, 1)
        assert_refused(grouped_mm.OPERATOR.run_into, dict(out=a, a=a, b=a), "a", ValueError, "at most")


def test_the_pass_leaves_what_is_too_large(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")

    assert routing.why_stock_is_better("rms_norm", torch.device("cpu"), m=1, k=MAX_SIZE) is None
    assert str(MAX_SIZE) in routing.why_stock_is_better("rms_norm", torch.device("cpu"), m=1, k=MAX_SIZE + 1)
