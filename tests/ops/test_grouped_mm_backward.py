"""The gradients of `grouped_mm`, against autograd through the float64 oracle."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from tests.grouped import FEW, FUSED, INTERLEAVED, MANY, ends, grouped_inputs, grouped_oracle, list_inputs, list_oracle
from tests.helpers import ACTIVATIONS, BF16, E4M3, FP16, FP32, capture, case_name, poison, same_bits

DIFFERENTIABLE = ("a", "b", "bias", "row_weight")
SHAPES = [(8, 272, 400), (0, 32, 64), (16, 64, 144)]


def oracle(**inputs):
    if isinstance(inputs["a"], list):
        return [expected.value for expected in list_oracle(**inputs)]
    return grouped_oracle(**inputs).value


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), tree)


def random_like_result(inputs):
    rng = torch.Generator().manual_seed(7)
    outs = tree_leaves(cutlass_ops.grouped_mm(**inputs))
    return [torch.randn(out.shape, generator=rng).to(out) for out in outs]


def with_leaves(inputs, names=DIFFERENTIABLE):
    """The inputs with those that are named requiring a gradient, and a flat list of them."""
    leaves = {name: inputs[name] for name in names if name in inputs}
    leaves = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), leaves)
    return inputs | leaves, tree_leaves(leaves)


def gradients(function, inputs, upstream, names=DIFFERENTIABLE):
    inputs, leaves = with_leaves(inputs, names)
    return torch.autograd.grad(tree_leaves(function(**inputs)), leaves, upstream)


def assert_close(found, exact, dtype, roundings=2):
    """Row by row. The gradient of the sums is rounded to the operands' dtype, and so is each result."""
    info = torch.finfo(dtype)
    for index, (actual, wanted) in enumerate(zip(found, exact, strict=True)):
        assert actual.shape == wanted.shape
        error = (actual.cpu().double() - wanted).norm(dim=-1)
        size = wanted.abs().clamp(min=info.smallest_normal).masked_fill(wanted == 0, 0).norm(dim=-1)
        assert (error <= roundings * info.eps / 2 * size).all(), (
            f"gradient {index}: {(error / size).nan_to_num().max()}"
        )


def check_gradients(inputs, upstream=None, names=DIFFERENTIABLE, function=cutlass_ops.grouped_mm):
    upstream = upstream or random_like_result(inputs)
    found = gradients(function, inputs, upstream, names)
    exact = gradients(oracle, in_float64(inputs), in_float64(upstream), names)
    assert_close(found, exact, tree_leaves(inputs["a"])[0].dtype)
    return found


@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize(
    "form, options",
    [
        ("2Dx3D", {}),
        ("2Dx3D", dict(layout="row-row")),
        ("2Dx3D", FUSED),
        ("3Dx3D", {}),
        ("3Dx2D", {}),
        ("2Dx2D", dict(layout="column-row")),
    ],
    ids=case_name,
)
def test_matches_float64(device, form, options, sizes):
    check_gradients(grouped_inputs(form, sizes, device, **options))


@pytest.mark.parametrize(
    "form, options",
    [
        ("2Dx3D", dict(a=FP16)),
        ("2Dx3D", dict(out_dtype=FP32)),
        ("2Dx3D", dict(bias=FP32)),
        ("2Dx3D", dict(gated=True)),
        ("2Dx3D", dict(gather=torch.int32)),
        ("2Dx3D", dict(row_weight=FP32)),
        ("3Dx3D", dict(bias=BF16, activation="gelu_tanh", gated=True)),
        ("2Dx2D", dict(activation="relu", integers=True)),  # No rounding may move a sum across the kink.
    ],
    ids=case_name,
)
def test_each_option(device, form, options):
    check_gradients(grouped_inputs(form, FEW, device, **options))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("form", ["2Dx3D", "3Dx2D"])
def test_each_activation(form, activation):
    check_gradients(grouped_inputs(form, FEW, "cpu", activation=activation))


@pytest.mark.parametrize("interleaved", [False, True])
def test_clamped_gate(interleaved):
    check_gradients(grouped_inputs("2Dx3D", FEW, "cpu", **INTERLEAVED | dict(interleaved=interleaved)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_input_alone(device, name):
    check_gradients(grouped_inputs("2Dx3D", FEW, device, **FUSED), names=[name])


@pytest.mark.parametrize(
    "options", [{}, dict(layout="row-row"), dict(bias=BF16, activation="silu", gated=True)], ids=case_name
)
def test_lists(device, options):
    inputs = list_inputs(SHAPES, device, **options)
    if "bias" in inputs:
        inputs["bias"][0] = inputs["bias"][0][None]
    check_gradients(inputs)


def test_a_list_may_have_one_weight_that_learns_and_one_output_that_counts(device):
    inputs = list_inputs(SHAPES, device)
    weight = inputs["b"][2].requires_grad_()
    cutlass_ops.grouped_mm(**inputs)[2].sum().backward()
    assert_close([weight.grad], [inputs["a"][2].cpu().double().sum(0)[:, None].expand_as(weight)], BF16)


@pytest.mark.parametrize("layout", ["row-column", "row-row"])
def test_the_gradient_of_a_weight_has_its_layout(device, layout):
    inputs = grouped_inputs("2Dx3D", FEW, device, layout=layout)
    (grad,) = check_gradients(inputs, names=["b"])
    assert grad.stride() == inputs["b"].stride()


def test_bad_offsets_and_indices_are_read_as_in_the_forward(device):
    inputs = grouped_inputs("2Dx3D", FEW, device, **FUSED)
    rows = len(inputs["a"])
    inputs["offs"].copy_(torch.tensor([-3, 9, 4, 25, 11, 20, 0]))
    inputs["gather"][:5] = torch.tensor([-1, -rows, -rows - 1, rows, 2**32])
    check_gradients(inputs)


def test_nan_in_unused_experts_and_past_the_last_offset_reaches_no_gradient(device):
    inputs = grouped_inputs("2Dx3D", FEW, device, **FUSED)
    unused = torch.tensor(FEW, device=device) == 0
    is_tail = torch.arange(len(inputs["gather"]), device=device) >= sum(FEW)
    inputs["gather"] = inputs["gather"].clamp(min=1).masked_fill(is_tail, 0)
    inputs["a"][0] = math.nan
    masks = dict(b=unused[:, None, None], bias=unused[:, None], row_weight=is_tail)
    inputs |= {name: poison(inputs[name], mask) for name, mask in masks.items()}
    (upstream,) = random_like_result(inputs)
    assert all(grad.isfinite().all() for grad in check_gradients(inputs, [poison(upstream, is_tail[:, None])]))


@pytest.mark.parametrize("sizes, tail", [((), 16), ((0, 0), 0)], ids=["no-groups", "no-rows"])
def test_nothing_to_compute_gives_zeros(device, sizes, tail):
    inputs = grouped_inputs("2Dx3D", sizes, device, tail=tail, **FUSED)
    grads = gradients(cutlass_ops.grouped_mm, inputs, random_like_result(inputs))
    assert [grad.shape for grad in grads] == [inputs[name].shape for name in DIFFERENTIABLE]
    assert not any(grad.any() for grad in grads)


def test_every_run_gives_the_same_bits(device):
    inputs = grouped_inputs("2Dx3D", MANY, device, **FUSED)
    inputs["gather"] %= 5
    upstream = random_like_result(inputs)
    runs = [gradients(cutlass_ops.grouped_mm, inputs, upstream) for _ in range(5)]
    assert all(same_bits(run, runs[0]) for run in runs)


@pytest.mark.parametrize("listed", [False, True], ids=["stacked", "list"])
def test_a_gradient_has_a_gradient(listed):
    options = dict(a=FP16, bias=FP32, activation="silu", gated=True)
    inputs = list_inputs(SHAPES, "cpu", **options) if listed else grouped_inputs("2Dx3D", FEW, "cpu", **FUSED | options)
    upstream = random_like_result(inputs)

    def of_penalty(function, inputs, upstream):
        inputs, leaves = with_leaves(inputs)
        first = torch.autograd.grad(tree_leaves(function(**inputs)), inputs["a"], upstream, create_graph=True)
        return torch.autograd.grad(sum(grad.double().square().sum() for grad in first), leaves)

    found = of_penalty(cutlass_ops.grouped_mm, inputs, upstream)
    exact = of_penalty(oracle, in_float64(inputs), in_float64(upstream))
    dtype = FP16 if listed else BF16  # The routing weights are bf16.
    assert_close(found, exact, dtype, roundings=4)


@pytest.mark.parametrize("listed", [False, True], ids=["stacked", "list"])
def test_the_backward_is_traced_without_the_values_of_the_offsets(device, listed):
    torch.compiler.reset()
    options = dict(bias=BF16, activation="silu", gated=True)
    inputs = list_inputs(SHAPES, device, **options) if listed else grouped_inputs("2Dx3D", FEW, device, **FUSED)
    check_gradients(inputs, function=torch.compile(cutlass_ops.grouped_mm, backend="aot_eager", fullgraph=True))


@pytest.mark.gpu
def test_a_captured_backward_is_replayed_on_new_offsets(cuda):
    inputs = grouped_inputs("2Dx3D", FEW, cuda, **FUSED)
    upstream = random_like_result(inputs)
    graph, found = capture(lambda: gradients(cutlass_ops.grouped_mm, inputs, upstream))
    inputs["offs"].copy_(ends([size // 2 for size in FEW[::-1]]))
    graph.replay()
    assert_close(found, gradients(oracle, in_float64(inputs), in_float64(upstream)), BF16)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("listed, name", [(False, "scale_a"), (False, "row_weight"), (True, "bias")], ids=case_name)
def test_fp8_runs_forward_and_refuses_a_gradient(device, listed, name, compiled):
    torch.compiler.reset()
    options = dict(a=E4M3, bias=BF16, activation="silu", gated=True)
    inputs = (
        list_inputs(SHAPES, device, **options) if listed else grouped_inputs("2Dx3D", FEW, device, **FUSED | options)
    )
    expected = tree_leaves(cutlass_ops.grouped_mm(**inputs))[0]
    function = cutlass_ops.grouped_mm
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    out = tree_leaves(function(**with_leaves(inputs, [name])[0]))[0]
    assert same_bits(out.detach(), expected)
    with pytest.raises(RuntimeError, match="grouped_mm on FP8 operands has no backward"):
        out.sum().backward()
