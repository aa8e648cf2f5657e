"""A repeated eager `scaled_mm` or `decode_attention` skips the dispatcher, and may lose nothing by it."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_ops import decode_attention, scaled_mm
from cutlass_ops.kernels.runtime import dispatch
from tests.helpers import attention_inputs, scaled_mm_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
OP = torch.ops.cutlass_ops.scaled_mm


@pytest.fixture
def inputs(cuda):
    """Like those of a call that is already known."""
    for _ in range(2):
        scaled_mm(**scaled_mm_inputs(5, 128, 256, cuda, bias=torch.bfloat16))
    known = scaled_mm_inputs(5, 128, 256, cuda, bias=torch.bfloat16)
    return known | {name: known[name].flip(-1) * 2 for name in ("scale_b", "bias")}


def went_the_long_way(inputs):
    with mock.patch.object(dispatch, "kernel_for", wraps=dispatch.kernel_for) as spy:
        out = scaled_mm(**inputs)
    assert torch.equal(out, OP(**inputs))
    return spy.called


def shifted(a):
    return torch.empty(a.numel() + 1, dtype=a.dtype, device=a.device)[1:].view(a.shape).copy_(a)


def test_new_tensors_of_the_same_kind_take_the_shortcut(inputs):
    assert not went_the_long_way(inputs)


@pytest.mark.parametrize("scales", ["tensor", "block"])
def test_other_scales_take_it_too(cuda, scales):
    inputs = scaled_mm_inputs(5, 384, 256, cuda, scale_a=scales, scale_b=scales)
    for _ in range(2):
        scaled_mm(**inputs)

    assert not went_the_long_way(inputs | {"scale_a": inputs["scale_a"] * 3})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a", shifted),
        ("a", lambda a: a.T.contiguous().T),
        ("b", lambda b: b.contiguous()),
        ("scale_a", lambda scale: scale[:1]),
        ("scale_a", torch._neg_view),
        ("scale_b", lambda scale: scale.repeat_interleave(2, 1)[:, ::2]),
        ("bias", lambda bias: bias.float()),
        ("activation", lambda _: "relu"),
        ("out_dtype", lambda _: torch.float32),
    ],
)
def test_any_difference_goes_the_long_way(inputs, name, change):
    changed = inputs | {name: change(inputs.get(name))}

    assert went_the_long_way(changed)
    for _ in range(2):
        went_the_long_way(changed)


def test_bad_input_still_raises(inputs):
    with pytest.raises(ValueError, match="scale_b is on cpu"):
        scaled_mm(**inputs | {"scale_b": inputs["scale_b"].cpu()})


def test_a_gradient_is_still_refused(inputs):
    inputs["bias"].requires_grad_()
    with torch.no_grad():
        for _ in range(2):
            scaled_mm(**inputs)

    with pytest.raises(RuntimeError, match="has no backward"):
        scaled_mm(**inputs).sum().backward()


def test_a_change_of_kernels_takes_effect(inputs, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")

    with mock.patch.object(dispatch, "kernel_for", side_effect=LookupError), pytest.raises(LookupError):
        scaled_mm(**inputs)


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_op(inputs, kind):
    seen = []

    def hook(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    name = "__torch_dispatch__" if kind is TorchDispatchMode else "__torch_function__"
    with type("Spy", (kind,), {name: hook})():
        scaled_mm(**inputs)
        scaled_mm(**inputs)

    assert seen.count(OP.default) == 2


def test_decode_attention_takes_it_with_its_own_options(cuda):
    for _ in range(2):
        decode_attention(**attention_inputs(cuda, mask=torch.bool))
    inputs = attention_inputs(cuda, mask=torch.bool)
    inputs["q"] = inputs["q"] * 2

    with mock.patch.object(dispatch, "kernel_for", side_effect=LookupError):
        out = decode_attention(**inputs)
        with pytest.raises(LookupError):
            decode_attention(**inputs, scale=0.5)

    assert torch.equal(out, torch.ops.cutlass_ops.decode_attention(**inputs)[0])
    with pytest.raises(RuntimeError, match="has no backward"):
        decode_attention(**inputs | {"q": inputs["q"].requires_grad_()}).sum().backward()
