"""The gradients of `attention` are right or refused."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import BF16, FP16, FP32, VIEWS, case_name, same_bits
from tests.prefill import prefill_inputs, prefill_oracle

SIZES = dict(queries=40, capacity=80)
LENGTHS = [80, 23, 0]


def in_float64(q, k, v, bias=None, seqlens=None, page_table=None, scale=None, window=None, causal=False):
    """A sequence at a time, reading only the keys in use."""
    batch, heads, queries, head_size = q.shape
    rows = []
    for b in range(batch):
        keys, values = (x[b] if page_table is None else x[page_table[b]].transpose(0, 1).flatten(1, 2) for x in (k, v))
        capacity = keys.shape[1]
        length = capacity if seqlens is None else int(seqlens[b])
        keys, values = (x[:, :length].repeat_interleave(heads // len(x), dim=0) for x in (keys, values))
        logits = q[b] @ keys.mT * (head_size**-0.5 if scale is None else scale)
        seen = torch.ones_like(logits, dtype=torch.bool)
        seen = seen.tril(length - queries) if causal else seen
        seen = seen.triu(length - queries - window + 1) if window else seen
        if bias is not None:
            part = bias.expand(batch, heads, queries, capacity)[b, ..., :length]
            seen = seen & (part if part.dtype == torch.bool else ~part.isneginf())
            logits = logits if part.dtype == torch.bool else logits + part
        weights = logits.where(seen, -math.inf).exp()
        rows.append(weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ values)
    return torch.stack(rows)


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def check_gradients(inputs, function=cutlass_ops.attention, names=None):
    names = names or [name for name, x in inputs.items() if is_float(x)]
    q = inputs["q"]
    grad = torch.randn(q.shape, generator=torch.Generator().manual_seed(1)).to(q)

    def gradients(function, inputs):
        leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        out = function(**inputs | leaves)
        return out, torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))

    out, actual = gradients(function, inputs)
    exact, expected = gradients(in_float64, {name: x.double() if is_float(x) else x for name, x in inputs.items()})
    torch.testing.assert_close(exact, prefill_oracle(**inputs)[0].value)
    assert same_bits(out.detach(), cutlass_ops.attention(**inputs))
    for name, got, wanted in zip(names, actual, expected, strict=True):
        assert (got.dtype, got.shape) == (inputs[name].dtype, inputs[name].shape)
        # A row's gradient may cancel to nothing, so its error is also allowed a share of a typical row's size.
        sizes = wanted.norm(dim=-1)
        allowed = 2 * torch.finfo(q.dtype).eps * (sizes + sizes.square().mean().sqrt())
        assert ((got - wanted).norm(dim=-1) <= allowed).all(), name


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(kv_heads=4, dtype=FP16),
        dict(causal=True, queries=80),
        dict(causal=True),
        dict(causal=True, queries=100),
        dict(causal=True, queries=80, scale=-0.1),
        dict(causal=True, queries=80, scale=0.0),
        dict(window=9, scale=0.05),
        dict(window=9, causal=True),
        dict(bias=torch.bool),
        dict(bias=torch.bool, bias_shape=(2, 4, 40, 1)),
        dict(bias=BF16, causal=True),
        dict(bias=BF16, bias_shape=(80,)),
        dict(bias=FP32, bias_shape=(1, 4, 40, 75), capacity=75),
        dict(lengths=LENGTHS),
        dict(lengths=LENGTHS, causal=True),
        dict(lengths=LENGTHS, causal=True, page_size=16, bias=BF16, window=30),
    ],
    ids=case_name,
)
def test_matches_float64(device, options):
    check_gradients(prefill_inputs(device, **SIZES | options))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_one_input_alone_needs_a_gradient(device, name):
    check_gradients(prefill_inputs(device, bias=BF16, **SIZES), names=[name])


@pytest.mark.parametrize("view", ["misaligned", "transposed"])
def test_any_layout(device, view):
    check_gradients({name: VIEWS[view](x) for name, x in prefill_inputs(device, **SIZES).items()})


def test_shared_pages_sum_their_gradients(device):
    inputs = prefill_inputs(device, lengths=[80, 50], page_size=16, **SIZES)
    check_gradients(inputs | {"page_table": inputs["page_table"][:1].expand(2, -1)})


@pytest.mark.parametrize("create_graph", [False, True], ids="create_graph={}".format)
def test_one_tensor_passed_three_times(device, create_graph):
    x = (prefill_inputs(device, **SIZES)["q"] / 4).requires_grad_()
    wide = x.detach().double().requires_grad_()
    (actual,) = torch.autograd.grad(cutlass_ops.attention(x, x, x).sum(), x, create_graph=create_graph)
    (expected,) = torch.autograd.grad(in_float64(wide, wide, wide).sum(), wide)
    assert actual.requires_grad == create_graph
    assert (actual - expected).norm() < torch.finfo(BF16).eps * expected.norm()


@pytest.mark.parametrize("options", [dict(queries=0), dict(capacity=0), dict(batch=0)], ids=case_name)
def test_zero_sizes(device, options):
    inputs = {name: x.requires_grad_() for name, x in prefill_inputs(device, **options).items()}
    cutlass_ops.attention(**inputs).sum().backward()
    assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in inputs.values())


@pytest.mark.parametrize(
    "options", [dict(causal=True, queries=80), dict(lengths=LENGTHS, page_size=16, bias=BF16)], ids=case_name
)
def test_compiled(device, options):
    torch.compiler.reset()
    compiled = torch.compile(cutlass_ops.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    check_gradients(prefill_inputs(device, **SIZES | options), compiled)


def test_the_output_has_a_gradient_beside_an_lse_that_has_none(device):
    inputs = prefill_inputs(device, **SIZES)
    check_gradients(inputs, lambda **inputs: cutlass_ops.attention(**inputs, return_lse=True)[0])
    inputs["q"].requires_grad_()
    out, lse = cutlass_ops.attention(**inputs, return_lse=True)
    with pytest.raises(RuntimeError, match="attention's log-sum-exp has no backward"):
        (out.sum() + lse.sum()).backward()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_with_dropout_the_forward_runs_and_a_gradient_is_refused(device, compiled):
    torch.compiler.reset()
    inputs = prefill_inputs(device, **SIZES)
    inputs["v"].requires_grad_()
    function = torch.compile(cutlass_ops.attention, backend="aot_eager", fullgraph=True, disable=not compiled)
    out = function(**inputs, dropout_p=0.1)
    with pytest.raises(RuntimeError, match="attention with dropout has no backward"):
        out.sum().backward()
