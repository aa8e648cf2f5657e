"""A repeated call runs its launch plan, and may lose nothing by it. The launchers run on CPU tensors."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cutlass_ops
from cutlass_ops import scaled_mm, tuning
from cutlass_ops.kernels.runtime import dispatch, plan
from cutlass_ops.ops.operator import OPERATORS
from tests.grouped import grouped_inputs, list_inputs
from tests.helpers import BF16, E4M3, attention_inputs, same_bits, scaled_mm_inputs
from tests.kernels.dry_run import launches_on
from tests.layer import dual_inputs, merged_inputs, mm_inputs, quantize_inputs, rms_norm_inputs
from tests.mixed import mixed_inputs, packed
from tests.prefill import prefill_inputs


def _mixed(device):
    inputs = mixed_inputs(5, 64, 256, device, bits=4, group=128)
    return {"a": inputs["a"], "weight": packed(inputs)}


CALLS = {
    "scaled_mm": lambda device: scaled_mm_inputs(5, 64, 128, device, bias=BF16, residual=BF16, out_scale=0.5),
    "mm": lambda device: mm_inputs(5, 64, 131, device, bias=BF16),
    "dual_mm": lambda device: dual_inputs(5, 64, 128, device, a=E4M3),
    "merged_mm": lambda device: merged_inputs(5, (64, 8, 16, 32, 8), 128, device, biases=(BF16, None)),
    "mixed_mm": _mixed,
    "grouped_mm": lambda device: grouped_inputs("2Dx3D", [3, 9], device, gather=torch.int64, gated=True),
    "grouped_mm_list": lambda device: list_inputs([(3, 16, 32), (5, 8, 16)], device, bias=BF16),
    "quantize": lambda device: quantize_inputs((2, 3, 256), device, granularity="tensor"),
    "rms_norm": lambda device: rms_norm_inputs((3, 256), device),
    "decode_attention": lambda device: attention_inputs(device, mask=torch.bool, return_lse=True),
    "attention": lambda device: prefill_inputs(device, heads=40, bias=torch.bool),
}
every_op = pytest.mark.parametrize("op", CALLS)


def public(op):
    return getattr(cutlass_ops, op.removesuffix("_list"))


def elsewhere(x):
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


@pytest.fixture
def launches():
    with launches_on() as made:
        yield made


@pytest.fixture
def inputs(launches):
    """Like those of a call that has a plan."""
    scaled_mm(**scaled_mm_inputs(5, 128, 256, "cpu", bias=BF16))
    return scaled_mm_inputs(5, 128, 256, "cpu", bias=BF16)


def is_planned_again(function, inputs):
    with mock.patch.object(dispatch, "new_plan", wraps=dispatch.new_plan) as planning:
        function(**inputs)
    return planning.called


@every_op
def test_other_tensors_get_the_launches_that_a_new_plan_would_make(launches, monkeypatch, op):
    first, kept = CALLS[op]("cpu"), {}
    second = tree_map_only(torch.Tensor, elsewhere, first)
    allocate = plan._empty_on_cpu
    monkeypatch.setattr(plan, "_empty_on_cpu", lambda *layout: kept.setdefault(layout, allocate(*layout)))
    public(op)(**first)
    count = len(launches)

    with mock.patch.object(OPERATORS[op], "overload", side_effect=AssertionError("it met the dispatcher")):
        public(op)(**second)
    plan.forget()
    public(op)(**second)

    assert launches[:count] != launches[count : 2 * count] == launches[2 * count :]


def test_tensors_that_shared_memory_may_part(launches):
    x, y = torch.ones(2, 4, 512, dtype=BF16)
    cutlass_ops.mm(x[:, :256], x[:, 256:].T)

    assert not is_planned_again(cutlass_ops.mm, {"a": x[:, :256], "b": y[:, 256:].T})
    assert launches[-1].arguments[0].weights[0].b.address == y[:, 256:].data_ptr()


def test_a_tensor_may_be_passed_twice(launches):
    inputs = scaled_mm_inputs(5, 64, 128, "cpu", scale_a="tensor", scale_b="tensor")
    inputs["scale_b"] = inputs["scale_a"]

    assert is_planned_again(scaled_mm, inputs) and not is_planned_again(scaled_mm, inputs)


def test_kernels_can_be_listed_without_being_loaded(launches):
    inputs, specs = CALLS["mm"]("cpu"), set()
    token = plan.wanted.set(specs)
    cutlass_ops.mm(**inputs)
    plan.wanted.reset(token)
    assert not launches

    cutlass_ops.mm(**inputs)
    assert specs == {launch.spec for launch in launches}


def test_a_size_as_large_as_an_address_stays_a_size(launches):
    q = torch.zeros(1, 1, 1, 64, dtype=BF16)
    k = q.expand(1, 1, 8, 64).as_strided((1, 1, 8, 64), (q.data_ptr() // 8 * 8, 64, 0, 1))
    cutlass_ops.decode_attention(q, k, k)

    assert not is_planned_again(cutlass_ops.decode_attention, {"q": q.clone(), "k": k, "v": k})
    assert launches[-1].arguments.k.stride0 == k.stride(0)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a", lambda a: torch.empty(a.numel() + 1, dtype=a.dtype)[1:].view(a.shape)),
        ("a", lambda a: a.T.contiguous().T),
        ("b", lambda b: b.contiguous()),
        ("scale_a", lambda scale: scale[:1]),
        ("scale_b", lambda scale: scale.repeat_interleave(2, 1)[:, ::2]),
        ("bias", lambda bias: bias.float()),
        ("activation", lambda _: "relu"),
        ("out_dtype", lambda _: torch.float32),
    ],
)
def test_any_difference_gets_a_plan_of_its_own(inputs, name, change):
    changed = inputs | {name: change(inputs.get(name))}

    assert is_planned_again(scaled_mm, changed)
    assert not is_planned_again(scaled_mm, changed) and not is_planned_again(scaled_mm, inputs)


def test_a_negated_view_is_resolved_first(inputs, launches):
    negated = torch._neg_view(inputs["scale_a"])

    for _ in range(2):
        scaled_mm(**inputs | {"scale_a": negated})

    assert all(launch.arguments[0].operands[0].address != negated.data_ptr() for launch in launches[1:])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"fast_accum": 0}, TypeError),
        ({"activation": {}}, TypeError),
        ({"bias": torch.ones(3, dtype=BF16)}, ValueError),
    ],
)
def test_bad_input_still_raises(inputs, change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        scaled_mm(**inputs | change)


def test_a_gradient_is_still_refused(inputs):
    inputs["bias"].requires_grad_()
    with torch.no_grad():
        scaled_mm(**inputs)

    with pytest.raises(RuntimeError, match="has no backward"):
        scaled_mm(**inputs).sum().backward()


def test_other_kernels_and_new_tuning_results_take_effect(inputs, monkeypatch):
    tuning.reload()
    assert is_planned_again(scaled_mm, inputs)

    monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: None)
    assert same_bits(scaled_mm(**inputs), OPERATORS["scaled_mm"].reference(**inputs))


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

    assert seen.count(torch.ops.cutlass_ops.scaled_mm.default) == 2


def test_the_profiler_sees_the_op(inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scaled_mm(**inputs)

    assert "cutlass_ops::scaled_mm" in {event.name for event in profile.events()}


@every_op
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_holds_the_op(launches, op, pre_dispatch):
    inputs = CALLS[op]("cpu")
    public(op)(**inputs)

    traced = make_fx(lambda: public(op)(**inputs), pre_dispatch=pre_dispatch)()

    assert f"cutlass_ops.{op}.default" in traced.code


@pytest.mark.filterwarnings("ignore")
def test_torchscript_traces_and_vmap_loops_over_the_op(launches):
    a, b = torch.ones(2, 8, 16, dtype=BF16)
    cutlass_ops.mm(a, b.T)

    assert "cutlass_ops::mm" in str(torch.jit.trace(lambda a: cutlass_ops.mm(a, b.T), a, check_trace=False).graph)
    launches.clear()
    assert torch.vmap(lambda a: cutlass_ops.mm(a, b.T))(a.expand(3, 8, 16)).shape == (3, 8, 8)
    assert len(launches) == 3


@every_op
@pytest.mark.parametrize("way", ["jvp", "dual"])
def test_a_forward_mode_gradient_is_refused_by_name(device, op, way):
    inputs = CALLS[op](device)
    name = next(name for name in ("scale_a", "a", "x", "q") if name in inputs)
    first, *others = tree_leaves(inputs[name])

    def call(x):
        return tree_leaves(public(op)(**inputs | {name: [x, *others] if others else x}))[-1]

    call(first)
    with pytest.raises(NotImplementedError, match=f"cutlass_ops.{op} has no forward-mode gradient"):
        if way == "jvp":
            torch.func.jvp(call, (first,), (torch.ones_like(first),))
        with forward_ad.dual_level():
            call(forward_ad.make_dual(first, torch.ones_like(first)))


def test_tensors_without_a_tangent_pass_under_forward_mode(device):
    inputs = CALLS["mm"](device)

    with forward_ad.dual_level():
        assert same_bits(cutlass_ops.mm(**inputs), OPERATORS["mm"].overload(**inputs))


@pytest.mark.gpu
@every_op
def test_a_plan_gives_the_bits_of_the_first_call(cuda, op):
    inputs = CALLS[op](cuda)
    expected = tree_leaves(public(op)(**inputs))
    moved = tree_map_only(torch.Tensor, elsewhere, inputs)

    assert not is_planned_again(public(op), moved)
    assert same_bits(tuple(tree_leaves(public(op)(**moved))), tuple(expected))
