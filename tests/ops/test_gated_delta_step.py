"""`gated_delta_step` against float64: the reference, the kernel in Triton's interpreter, and on a GPU."""

from unittest import mock

import pytest
import torch

from cutlass_ops import gated_delta_step
from cutlass_ops.ops.gated_delta_step import OP, OPERATOR
from tests.delta_net import STATES, assert_step, check_steps, plain_step, step_inputs, widened
from tests.portable.interpreter import compiled_for, interpreted

QWEN = dict(heads=(16, 32), sizes=(128, 128))


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """Calls a check with a device."""
    if request.param == "interpreter":
        return lambda check, *args: interpreted(check, "cpu", *args)
    if request.param == "cuda":
        request.getfixturevalue("triton_on_the_gpu")
    return lambda check, *args: check(request.param, *args)


@pytest.fixture
def triton_on_the_gpu(cuda, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    with mock.patch.object(OPERATOR.call, "reference", side_effect=AssertionError("the reference ran")):
        yield cuda


def check(device, sizes, options):
    torch.manual_seed(0)
    check_steps(step_inputs(device, **sizes) | options)


CASES = {
    "plain": ({}, {}),
    "odd sizes": (dict(batch=3, heads=(1, 3), sizes=(12, 7), taps=3, dtype=torch.float16, bias=True), {}),
    "constants": (dict(heads=(2, 2), taps=1, dtype=torch.float32), dict(scale=-0.5, eps=0.25, qk_eps=2.0)),
}


@pytest.mark.parametrize("case", CASES)
def test_steps(run, case):
    run(check, *CASES[case])


def check_strided(device):
    """Each tensor is every other element of a larger one, whose others must stay as they are."""
    torch.manual_seed(0)
    wholes = {name: torch.stack([torch.full_like(x, 7), x], -1) for name, x in step_inputs(device, bias=True).items()}
    check_steps({name: whole[..., 1] for name, whole in wholes.items()}, steps=1)
    assert all((whole[..., 0] == 7).all() for whole in wholes.values())


def test_any_strides(run):
    run(check_strided)


def check_extremes(device):
    """A tiny step meets a large speed, gates are shut and wide open, and one sequence's NaN stays its own."""
    torch.manual_seed(0)
    inputs = step_inputs(device)
    inputs["dt"][0] = torch.tensor([-14.0, -100.0, 100.0, 25.0])
    inputs["a_log"][:] = torch.tensor([14.0, 0.0, 0.0, -4.0])
    inputs["beta"][0, :2] = torch.tensor([-200.0, 200.0])
    inputs["gate"][0, 0, :2] = torch.tensor([-200.0, 200.0])
    inputs["dt"][1] = torch.nan
    wide = widened(inputs)

    result, exact = gated_delta_step(**inputs), plain_step(**wide)

    first = [{name: each[name][:1] for name in STATES} for each in (inputs, wide)]
    assert_step(result[:1], first[0], exact[:1], first[1])
    assert result[1].isnan().all() and inputs["state"][1].isnan().all()


def test_extreme_values(run):
    run(check_extremes)


def check_empty(device):
    assert gated_delta_step(**step_inputs(device, batch=0)).shape == (0, 4, 8)


def test_an_empty_batch(run):
    run(check_empty)


def test_opcheck():
    torch.library.opcheck(OP, tuple(step_inputs(bias=True).values()), test_utils=("test_schema", "test_faketensor"))


def test_compiled_with_both_states_written():
    torch.compiler.reset()
    check_steps(step_inputs(), run=torch.compile(gated_delta_step, backend="aot_eager", fullgraph=True, dynamic=True))


@pytest.mark.parametrize(
    "name, change, error",
    [
        ("x", lambda x: x.long(), TypeError),
        ("x", lambda x: x[0], ValueError),
        ("conv_state", lambda x: x.float(), TypeError),
        ("conv_state", lambda x: x[:, 1:], ValueError),
        ("conv_state", lambda x: x.repeat(1, 1, 5), ValueError),
        ("conv_state", lambda x: x[:1].expand_as(x), ValueError),
        ("state", lambda x: x.bfloat16(), TypeError),
        ("state", lambda x: x[:1], ValueError),
        ("state", lambda x: x.repeat(1, 1, 17, 1), ValueError),
        ("dt", lambda x: x.to("meta"), ValueError),
        ("gate", lambda x: None, TypeError),
        *((name, lambda x: x[..., 1:], ValueError) for name in step_inputs(bias=True) if name not in ("x", *STATES)),
        ("eps", lambda _: -1.0, ValueError),
        ("qk_eps", lambda _: torch.inf, ValueError),
        ("scale", lambda _: torch.nan, ValueError),
    ],
)
def test_bad_input_is_named(name, change, error):
    inputs = step_inputs(bias=True)

    with pytest.raises(error, match=rf"^{name} "):
        gated_delta_step(**inputs | {name: change(inputs.get(name))})


def test_channels_must_be_whole_heads():
    with pytest.raises(ValueError, match=r"^x .* Hk a divisor of H"):
        gated_delta_step(**step_inputs(heads=(3, 4)))


def test_it_compiles_for_hopper_and_moves_the_state_in_runs_of_16_bytes():
    (kernel,) = compiled_for("sm90", OP, **step_inputs(batch=1, **QWEN))

    assert all(word in kernel.asm["ptx"] for word in ("ld.global.v4.b32", "st.global.v4.b32", "griddepcontrol.wait"))
    assert kernel.metadata.launch_pdl and kernel.metadata.shared < 16384  # The state never changes its layout.


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [QWEN | {"batch": 1}, QWEN | {"batch": 67}, QWEN | {"heads": (16, 48)}])
def test_a_models_sizes(triton_on_the_gpu, sizes):
    check_steps(step_inputs("cuda", **sizes), steps=4)


@pytest.mark.gpu
def test_launches_in_a_graph_wait_for_one_another(triton_on_the_gpu):
    inputs = step_inputs("cuda", batch=3, **QWEN)
    replayed = {name: x.clone() for name, x in inputs.items()}

    def chain(given, after_each):
        result = given["gate"]
        for _ in range(20):
            result = gated_delta_step(**given | {"gate": result})
            after_each()
        return result

    expected = chain(inputs, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(replayed, lambda: None)
    graph.replay()

    assert torch.equal(result, expected) and all(torch.equal(replayed[name], inputs[name]) for name in STATES)
