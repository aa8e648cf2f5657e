"""The gradients of `mm` and `dual_mm`, against autograd through the float64 oracles."""

import pytest
import torch

import cutlass_ops
from tests.helpers import ACTIVATIONS, BF16, FP16, FP32, capture, case_name, same_bits
from tests.layer import BATCHES, K, N, dual_inputs, dual_oracle, mm_inputs, mm_oracle


def function_for(inputs):
    return cutlass_ops.mm if "b" in inputs else cutlass_ops.dual_mm


def oracle(**inputs):
    return (mm_oracle if "b" in inputs else dual_oracle)(**inputs).value


def in_float64(inputs):
    return {name: x.cpu().double() if torch.is_tensor(x) else x for name, x in inputs.items()}


def gradients(function, inputs, names=None, order=1):
    """Of a fixed random projection of the result, or at order 2, of such a projection of those gradients."""
    names = names or [name for name, x in inputs.items() if torch.is_tensor(x)]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    outs = [function(**inputs | leaves)]
    for remaining in reversed(range(order)):
        rng = torch.Generator().manual_seed(7)
        upstream = [torch.randint(-8, 9, out.shape, generator=rng).to(out) / 8 for out in outs]
        outs = torch.autograd.grad(outs, list(leaves.values()), upstream, create_graph=remaining > 0)
    return dict(zip(names, outs, strict=True))


def check_gradients(inputs, function=None, roundings=3, **how):
    """Row by row. The gradient of the sums is rounded, then each product, and then their sum over sides and batch."""
    found = gradients(function or function_for(inputs), inputs, **how)
    for name, exact in gradients(oracle, in_float64(inputs), **how).items():
        assert (found[name].shape, found[name].dtype) == (exact.shape, inputs[name].dtype)
        along = -2 if name in ("b", "b0", "b1") else -1
        error, size = (found[name].cpu().double() - exact).norm(dim=along), exact.norm(dim=along)
        allowed = roundings * torch.finfo(inputs["a"].dtype).eps / 2 * size
        assert (error <= allowed).all(), f"{name}: {(error / allowed).nan_to_num().max():.3g} times the allowed error"
    return found


@pytest.mark.parametrize("m", [7, 300])
def test_dual_mm(device, m):
    check_gradients(dual_inputs(m, N, K, device))


@pytest.mark.parametrize("m", [7, 300])
@pytest.mark.parametrize("options", [{}, dict(bias=BF16, activation="silu", residual=BF16)], ids=["plain", "fused"])
def test_mm(device, options, m):
    check_gradients(mm_inputs(m, N, K, device, **options))


@pytest.mark.parametrize("batches", BATCHES, ids=case_name)
def test_batches_broadcast(device, batches):
    check_gradients(dual_inputs(7, N, K, device, batches=batches))


@pytest.mark.parametrize(
    "options",
    [
        dict(a=FP16, biases=(FP32, FP16), activation="gelu"),
        dict(biases=(None, None)),
        dict(activation=None, out_dtype=FP32),
        *(dict(activation=activation) for activation in ACTIVATIONS),
        dict(layout="column-row-column"),
    ],
    ids=case_name,
)
def test_each_option(options):
    inputs = dual_inputs(7, N, K, "cpu", **options)
    found = check_gradients(inputs)
    assert all(found[name].stride() == inputs[name].stride() for name in ("b0", "b1"))


def test_mm_without_an_activation_and_with_other_dtypes():
    inputs = mm_inputs(7, N, K, "cpu", a=FP16, layout="column-row", bias=FP32, residual=FP32)
    check_gradients(inputs | dict(bias=inputs["bias"][None]))


@pytest.mark.parametrize("widths", [(N, 1), (1, N)], ids=case_name)
def test_one_column_gets_the_gradient_of_all(widths):
    inputs = dual_inputs(64, N, K, "cpu", widths=widths, batches=((3,), (), (3,)))
    check_gradients(inputs, names=["a", "b0", "b1"])
    check_gradients(inputs | dict(bias0=torch.linspace(-1, 1, N), bias1=torch.linspace(2, -1, 3 * N).view(3, 1, N)))


@pytest.mark.parametrize("name", ["a", "b0", "b1", "bias0", "bias1"])
def test_one_input_alone(name):
    check_gradients(dual_inputs(7, N, K, "cpu"), names=[name])


def test_one_weight_on_both_sides_gets_both_gradients():
    inputs = dual_inputs(7, N, K, "cpu")
    inputs["b1"] = inputs["b0"]
    apart = gradients(cutlass_ops.dual_mm, inputs)
    tied = gradients(lambda b0, b1, **rest: cutlass_ops.dual_mm(b0=b0, b1=b0, **rest), inputs, ["b0"])
    assert same_bits(tied["b0"], apart["b0"] + apart["b1"])


@pytest.mark.parametrize("g, m, n, k", [(2, 0, N, K), (2, 7, 0, K), (2, 7, N, 0), (0, 7, N, K)])
def test_zero_sizes(device, g, m, n, k):
    inputs = dual_inputs(m, n, k, device, batches=((g,), (), (g,)))
    if k == 0:  # The biases alone make a result.
        check_gradients(inputs)
    else:
        assert not any(grad.any() for grad in gradients(cutlass_ops.dual_mm, inputs).values())


def test_the_gradient_has_a_gradient():
    check_gradients(dual_inputs(7, N, K, "cpu", batches=((3,), (), (3,))), order=2, roundings=6)


def test_autocast_changes_nothing(device):
    inputs = dual_inputs(7, N, K, device)
    with torch.autocast(device, FP16):
        found = gradients(cutlass_ops.dual_mm, inputs)
    assert same_bits(tuple(found.values()), tuple(gradients(cutlass_ops.dual_mm, inputs).values()))


@pytest.mark.parametrize("op", ["mm", "dual_mm"])
def test_the_backward_traces_once_for_any_size(op):
    torch.compiler.reset()
    compiled = torch.compile(getattr(cutlass_ops, op), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (7, 11):
            fused = mm_inputs(m, N, K, "cpu", bias=BF16, activation="silu", residual=BF16)
            check_gradients(fused if op == "mm" else dual_inputs(m, N, K, "cpu", batches=((3,), (), (3,))), compiled)


@pytest.mark.gpu
def test_the_backward_can_be_captured(cuda):
    inputs, new = (dual_inputs(7, N, K, cuda, seed=seed) for seed in (0, 1))

    def step(inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out = cutlass_ops.dual_mm(**leaves)
        return torch.autograd.grad(out, list(leaves.values()), out.detach())

    graph, found = capture(lambda: step(inputs))
    for name, tensor in inputs.items():
        tensor.copy_(new[name])
    graph.replay()
    assert same_bits(found, step(new))
