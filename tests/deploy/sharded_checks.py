"""What each rank checks of our ops on DTensors."""

import functools
import itertools
import os
import unittest
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

import cutlass_ops
from cutlass_ops.kernels.gemm.cute.spec import Problem, Variant
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.sm90.gemm.heuristics import choose, specify
from tests.deploy.calls import CALLS, FP32, S0, S1, S2, P, R, op_of, tensors_in
from tests.helpers import BF16, E4M3
from tests.lowering.helpers import half, routed, run_pass, worst_row_error
from tests.manual import snippet

WITH_GRADIENTS = ["mm", "mm-activation", "dual_mm-bf16", "grouped_mm-bf16", "grouped_mm-list-gated"]


def distributed(inputs, mesh, *sharded):
    """Replicated, but for one `(name, dim)` on each dimension of the mesh."""

    def place(name, tensor):
        placements = [Shard(dim) if name == chosen and dim < tensor.ndim else R for chosen, dim in sharded]
        return distribute_tensor(tensor, mesh, placements or None, src_data_rank=None)

    return {name: tree_map_only(torch.Tensor, functools.partial(place, name), x) for name, x in inputs.items()}


def assert_is_whole(results, expected):
    for result, wanted in zip(tensors_in(results), tensors_in(expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        # Each rank rounds its share of a sum. Otherwise only the order of a sum in fp32 may differ.
        eps = torch.finfo(wanted.dtype).eps if wanted.dtype != FP32 else 1e-5
        largest = wanted.float().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        atol = largest * (eps if P in result.placements else 1e-5)
        rtol = 0 if wanted.dtype == E4M3 else eps
        torch.testing.assert_close(result.float().full_tensor(), wanted.float(), rtol=rtol, atol=atol)


def for_each(mesh, check, calls):
    for call in calls:
        try:
            check(mesh, call)
        except BaseException as error:
            error.add_note(f"in {call}")
            raise


def check_every_sharding(mesh, call):
    inputs = CALLS[call][0]()
    expected = op_of(call)(**inputs)
    choices = [(name, dim) for name, x in inputs.items() for one in tensors_in(x)[:1] for dim in range(one.ndim)]
    for sharded in itertools.product(choices, repeat=mesh.ndim):
        try:
            assert_is_whole(op_of(call)(**distributed(inputs, mesh, *sharded)), expected)
        except Exception as error:
            error.add_note(f"with {sharded} sharded")
            raise


def check_nothing_moves(mesh, call):
    make, kept = CALLS[call]
    for name, dim, placement in kept:
        inputs = distributed(make(), mesh, (name, dim))
        with CommDebugMode() as moves:
            result = tensors_in(op_of(call)(**inputs))[0]
        assert (moves.get_total_counts(), result.placements) == (0, (placement,)), (name, dim)


def check_gradients(mesh, call):
    def gradients(inputs):
        leaves = [x.requires_grad_() for x in tensors_in(inputs) if x.is_floating_point()]
        results = [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors_in(op_of(call)(**inputs))]
        weighted = sum((x.flatten() * torch.arange(x.numel()).cos()).sum() for x in results)
        return torch.autograd.grad(weighted, leaves)

    make, kept = CALLS[call]
    expected = gradients(make())
    for name, dim, _ in [("", 0, R), *kept]:
        for result, wanted in zip(gradients(distributed(make(), mesh, (name, dim))), expected, strict=True):
            error = (result.full_tensor() - wanted).float().norm() / wanted.float().norm()
            assert error <= torch.finfo(BF16).eps, (name, dim)


def check_a_partial_input_is_summed_first(mesh):
    inputs = CALLS["mm-activation"][0]()
    share = DTensor.from_local(inputs["a"] * (mesh.get_local_rank() == 0), mesh, [P])
    with torch.inference_mode():
        assert_is_whole(cutlass_ops.mm(**distributed(inputs, mesh, ("b", 1)) | {"a": share}), cutlass_ops.mm(**inputs))


def check_strided_shares(mesh):
    """FSDP over tensor parallelism leaves them. The bias must meet its own columns."""
    inputs = CALLS["mm-wide"][0]()
    outer, inner = mesh.get_coordinate()
    own = inputs["b"].chunk(2, 1)[inner].chunk(2, 1)[outer]
    strided = DTensor.from_local(own, mesh, [_StridedShard(1, split_factor=2), S1])
    for sharded in ([], [("bias", 0), ("bias", 0)]):
        result = cutlass_ops.mm(**distributed(inputs, mesh, *sharded) | {"b": strided})
        assert_is_whole(result, cutlass_ops.mm(**inputs))


def check_a_gathered_weight_is_told_once(mesh):
    inputs = distributed(CALLS["mm-activation"][0](), mesh, ("b", 0))
    with unittest.TestCase().assertLogs("cutlass_ops") as logs:
        cutlass_ops.mm(**inputs), cutlass_ops.mm(**inputs)
    (message,) = logs.output
    assert "mm moves b between the ranks at each call" in message


def check_a_packed_layer(mesh):
    torch.manual_seed(0)
    linear, x = cutlass_ops.MixedLinear.from_linear(torch.nn.Linear(256, 32, dtype=BF16)), torch.randn(2, 3, 256)
    expected = linear(x.bfloat16())
    names = {"layer": linear, "mesh": mesh, "nn": torch.nn, "Shard": Shard, "distribute_tensor": distribute_tensor}
    exec(snippet("docs/deploy.md", "distribute_tensor"), names)
    result = linear(distribute_tensor(x.bfloat16(), mesh))
    assert result.placements == (S2,)
    assert_is_whole(result, expected)


def check_refusals(mesh):
    plain = CALLS["attention"][0]()
    inputs = distributed(plain, mesh, ("k", 1))
    with pytest.raises(TypeError, match="seqlens is a plain tensor; it must be a DTensor, as q is"):
        cutlass_ops.attention(**inputs | {"seqlens": plain["seqlens"]})
    with pytest.raises(ValueError, match=r"dropout_p is 0\.5; it must be 0 with DTensors"):
        cutlass_ops.attention(**inputs, dropout_p=0.5)
    with pytest.raises(RuntimeError, match="attention on DTensors has no backward"):
        cutlass_ops.attention(**inputs | {"q": inputs["q"].detach().requires_grad_()})[0].sum().backward()
    with pytest.raises(ValueError, match=r"k is on .*; it must be on .*, with q"):
        cutlass_ops.attention(**inputs | {"k": DTensor.from_local(plain["k"], DeviceMesh("cpu", [[0], [1]]))})
    # A rank's share of these two heads is one, which would broadcast.
    with pytest.raises(ValueError, match=r"bias has shape \[2, 1, 1\]"):
        cutlass_ops.attention(**inputs | {"bias": distribute_tensor(torch.zeros(2, 1, 1), mesh, [S0])})


def check_compiled(mesh):
    """Traced with a dynamic size, and with a gradient that nobody asks for until the end."""
    torch.compiler.reset()
    for call, sharded, dynamic in [("grouped_mm-fused", ("b", 0), False), ("scaled_mm", ("b", 0), True)]:
        plain = CALLS[call][0]()
        inputs = distributed(plain, mesh, sharded)
        inputs["bias"].requires_grad_(call == "scaled_mm")
        result = torch.compile(op_of(call), backend="aot_eager", fullgraph=True, dynamic=dynamic)(**inputs)
        assert_is_whole(result.detach(), op_of(call)(**plain))
    with pytest.raises(RuntimeError, match="scaled_mm has no backward"):
        result.full_tensor().sum().backward()


def decode_step(x, query, keys, values, out, bias):
    q = F.linear(x, query).view(4, 8, 1, 32)
    keys, values = (cache.repeat_interleave(2, dim=1) for cache in (keys, values))
    return F.silu(F.linear(attend(q, keys, values).flatten(1), out, bias))


def attend(q, keys, values):
    """DTensor has no rule for the CPU's SDPA."""
    if not isinstance(q, DTensor):
        return F.scaled_dot_product_attention(q, keys, values)
    return DTensor.from_local(attend(*(x.to_local() for x in (q, keys, values))), q.device_mesh, q.placements)


@torch.no_grad()
def check_local_calls_are_rewritten(mesh, cache):
    torch.manual_seed(0)
    x, query, out = half(4, 64), half(256, 64), half(48, 256)
    whole = x, query, half(4, 4, 40, 32), half(4, 4, 40, 32), out, half(48)
    shares = [distribute_tensor(x, mesh, [where]) for x, where in zip(whole, (R, S0, S1, S1, S1, R), strict=True)]

    result, report = run_pass(decode_step, *shares)

    first, attention, last = report.rewrites
    assert (first.shapes["b"], attention.shapes["k"], last.shapes["b"]) == ((64, 128), (4, 2, 40, 32), (128, 48))
    assert routed(report)[1] == ("decode_attention", "repeat_kv")
    assert "silu" not in last.folded  # It comes after the ranks' sum.
    assert worst_row_error(result.full_tensor(), decode_step(*(x.double() for x in whole))) < 2 * torch.finfo(BF16).eps

    # With no GPU nothing is launched, so each rank asks for the kernel that its last matmul would take.
    os.environ["CUTLASS_OPS_CACHE_DIR"] = str(cache)
    (m, k), n = last.shapes["a"], last.shapes["b"][1]
    spec = specify(Variant.usual(BF16), choose(132, Problem(m, n, 2 * k, False)))
    compile_kernel = mock.Mock(side_effect=lambda spec, path: path.write_text(repr(spec)))
    with mock.patch.multiple(compiler, _compile=compile_kernel, _toolchain=lambda: "a stand-in"):
        own = compiler.build(spec), compile_kernel.call_count
    torch.distributed.all_gather_object(found := [None, None], own)
    assert sorted(found) == [(own[0], 0), (own[0], 1)]
