import inspect
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import cutlass_ops
from cutlass_ops.kernels.runtime import cache, dispatch, table, verified
from cutlass_ops.kernels.runtime.table import BLACKWELL, HOPPER, OPS, PORTABLE
from cutlass_ops.kernels.runtime.target import NAMED_ARCHS, Target, named_target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.lowering import cache_key, routing
from tests.helpers import scaled_mm_inputs

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
COMMAND = "cutlass-ops doctor --verify"


def launches(kernels):
    return [kernels.module(op).launch for op in OPS]


def chosen(device=GPU):
    return [dispatch.kernel_for(op, device) for op in OPS]


def verify(card, *ops):
    verified.record(card, dict.fromkeys(ops, True))
    dispatch.forget()


def test_every_module_of_the_table_exists_and_none_is_left_out():
    for kernels in table.TABLE:
        for op in kernels.ops:
            names = "launch", "describe", *["loses_to_stock"] * (op in OPS)
            assert all(callable(getattr(kernels.module(op), name)) for name in names)


def test_each_tensor_gets_the_kernels_of_its_own_card(host, caplog):
    host.plug("sm90", "sm80", "sm89", "sm120")

    assert list(map(inspect.unwrap, chosen())) == launches(HOPPER)
    assert all(chosen(torch.device("cuda", index)) == launches(PORTABLE) for index in (1, 2, 3))
    assert chosen(CPU) == [None] * len(OPS)
    assert not caplog.records


def test_a_card_of_the_future_gets_triton(host):
    assert dispatch.choose("mm", Target("sm130", 200, "new")) == (PORTABLE, None, False)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.parametrize(
    "fault, reason",
    [({"missing": {"cutlass"}}, "not installed"), ({"missing": {"tvm_ffi"}}, "tvm-ffi"), ({"cuda": (12, 2)}, "12.2")],
)
def test_without_the_dsl_triton_runs_and_cute_raises(host, arch, fault, reason, caplog, monkeypatch):
    host.plug(arch)
    vars(host).update(fault)

    assert chosen() == launches(PORTABLE)
    assert [reason in message for message in caplog.messages] == [True]
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "cute")
    with pytest.raises(RuntimeError, match=f"CUTLASS_OPS_KERNELS is cute, but .*{reason}"):
        dispatch.kernel_for("scaled_mm", GPU)


def test_an_old_card_is_named_with_the_need(host, caplog, monkeypatch):
    host.plug("sm75")

    assert dispatch.kernel_for("mm", GPU) is None
    assert re.search(r"slow PyTorch reference: Tesla T4 \(sm75\).*sm80 or newer", caplog.text)
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    with pytest.raises(RuntimeError, match=r"Tesla T4 \(sm75\).*sm80 or newer"):
        dispatch.kernel_for("mm", GPU)


def test_without_triton_the_reference_runs(host, caplog):
    host.plug("sm80")
    host.missing = {"triton"}

    assert dispatch.kernel_for("mm", GPU) is None
    assert "triton is not installed" in caplog.text


def test_a_forced_family_is_taken_or_raises(host, monkeypatch):
    host.plug("sm90", "sm89", "sm100")
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    assert chosen() == launches(PORTABLE)
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "reference")
    assert chosen() == [None] * len(OPS)

    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "cute")
    assert dispatch.kernel_for("scaled_mm", torch.device("cuda", 2)) is BLACKWELL.module("scaled_mm").launch
    for index, card in ((1, "L40S"), (2, "B200")):
        with pytest.raises(RuntimeError, match=f"quantize has no CuTe kernel for NVIDIA {card}"):
            dispatch.kernel_for("quantize", torch.device("cuda", index))


def test_only_forced_and_interpreted_triton_takes_cpu_tensors(host, monkeypatch):
    portable = launches(PORTABLE)  # Triton reads the variable as a kernel is defined.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert chosen(CPU) == [None] * len(OPS)
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    assert chosen(CPU) == portable
    assert "not on an NVIDIA GPU" in routing.why_stock_is_better("mm", CPU)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET is not 1"):
        chosen(CPU)


@pytest.mark.parametrize("arch", ["sm100", "sm103", "sm110"])
def test_unverified_blackwell_uses_triton_with_one_warning(host, arch, caplog):
    card = host.plug(arch)

    assert chosen() == chosen() == launches(PORTABLE)
    assert [COMMAND in message and card.name in message for message in caplog.messages] == [True]


def test_each_op_is_verified_by_itself(host):
    card = host.plug("sm100")
    verify(card, "scaled_mm")
    verify(card, "mm", "grouped_mm")
    verified.record(card, {"mm": False})
    dispatch.forget()

    assert [op for op in OPS if dispatch.choose(op, card).kernels is BLACKWELL] == ["scaled_mm", "grouped_mm"]


@pytest.mark.parametrize("family", ["auto", "cute"])
def test_a_missing_form_goes_to_triton_unless_the_family_is_forced(host, family, monkeypatch):
    verify(host.plug("sm100"), "scaled_mm")
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    monkeypatch.setattr(BLACKWELL.module("scaled_mm"), "launch", first := mock.Mock(return_value=None))
    monkeypatch.setattr(PORTABLE.module("scaled_mm"), "launch", second := mock.Mock())
    launch = dispatch.kernel_for("scaled_mm", GPU)

    launch("out")
    first.side_effect = ValueError
    with pytest.raises(ValueError):
        launch("out")
    assert not second.called

    first.side_effect = UnsupportedError("blockwise scales")
    if family == "auto":
        launch("out", blockwise=True)
        second.assert_called_once_with("out", blockwise=True)
    else:
        with pytest.raises(UnsupportedError, match="blockwise"):
            launch("out", blockwise=True)


@pytest.mark.parametrize("change", ["source", "driver", "card"])
def test_a_record_holds_for_one_source_driver_and_card(host, change, monkeypatch):
    card = host.plug("sm100")
    verify(card, "scaled_mm")
    assert verified.outcomes(card) == {"scaled_mm": True}
    old = verified.path_of(card)

    if change == "source":
        monkeypatch.setattr(cache, "source_digest", lambda: "an upgrade")
    elif change == "driver":
        host.release = "580.2"
    else:
        card = Target("sm100", card.sm_count, "NVIDIA GB200")

    assert verified.outcomes(card) == {}
    old.rename(verified.path_of(card))
    assert verified.outcomes(card) == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9].encode(),
        lambda text: b"",
        lambda text: b"\xff\xfe\0\x80",
        lambda text: b"[]",
        lambda text: json.dumps(json.loads(text) | {"format": verified.FORMAT + 1}).encode(),
        lambda text: json.dumps(json.loads(text) | {"passed": ["scaled_mm"]}).encode(),
        lambda text: text.replace("true", '"false"').encode(),
    ],
    ids=["cut", "empty", "binary", "a list", "a newer format", "no mapping", "no bool"],
)
def test_a_damaged_record_counts_as_unverified_and_is_replaced(host, damage):
    card = host.plug("sm100")
    verify(card, "scaled_mm")
    path = verified.path_of(card)
    path.write_bytes(damage(path.read_text()))

    assert dispatch.choose("scaled_mm", card).is_unverified
    verify(card, "mm")
    assert verified.passed(card) == {"mm"}


def test_an_interrupted_write_leaves_the_old_record(host):
    card = host.plug("sm100")
    verify(card, "scaled_mm")
    with mock.patch("os.replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        verified.record(card, {"mm": True})

    assert verified.outcomes(card) == {"scaled_mm": True}


def test_the_best_family_never_allows_a_reference(host):
    best = [dispatch.best_family(card) for card in (*map(named_target, ("sm90", "sm80", "sm100")), host.plug("sm75"))]
    assert best == ["cute", "triton", "triton", "triton"]
    verify(named_target("sm100"), "mm")
    assert dispatch.best_family(named_target("sm100")) == "auto"
    host.missing = {"triton"}
    assert dispatch.best_family(named_target("sm100")) == "cute"


def layer(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)


def test_compiled_graphs_stay_stock_until_the_card_is_verified(host):
    card, inputs = host.plug("sm100"), scaled_mm_inputs(16, 64, 64, "cpu", scale_a="tensor", scale_b="tensor")

    report = cutlass_ops.explain(layer, **inputs, target="sm100")
    assert not report.rewrites
    assert [COMMAND in skip.reason for skip in report.skipped] == [True]
    assert all(COMMAND in dispatch.why_unverified(op, card) for op in OPS)

    verify(card, "scaled_mm")
    (call,) = cutlass_ops.explain(layer, **inputs, target="sm100").rewrites
    assert call.kernel.startswith("sm100_gemm")
    assert {op for op in OPS if dispatch.why_unverified(op, card)} == set(BLACKWELL.ops) - {"scaled_mm"}


def test_explain_names_triton_for_a_form_that_blackwell_lacks(host):
    verify(card := host.plug("sm100"), "scaled_mm")
    problem = dict(m=8, n=256, k=256, fast_accum=False, dtype=torch.int8)

    with routing.assume_target(card):
        assert routing.kernel_name("scaled_mm", CPU, **problem) == PORTABLE.module("scaled_mm").describe(
            card, op="scaled_mm", **problem
        )


@pytest.mark.parametrize("arch", ["sm80", "sm120"])
def test_explain_answers_for_a_triton_card(host, arch):
    a, b = torch.ones(8, 64, dtype=torch.bfloat16), torch.ones(64, 32, dtype=torch.bfloat16)

    (call,) = cutlass_ops.explain(cutlass_ops.mm, a, b, target=arch).rewrites

    assert call.kernel == PORTABLE.module("mm").describe(named_target(arch), op="mm", m=8, n=32, k=64)


def test_the_graph_cache_key_follows_verification_and_the_family(host, monkeypatch):
    card = host.plug("sm100")
    monkeypatch.setattr(cache_key, "gpu_target", lambda index: card)
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, device_count=lambda: 1):
        keys = [cache_key.cache_key(None)]
        for op in ("mm", "scaled_mm"):
            verify(card, op)
            keys.append(cache_key.cache_key(None))
        host.missing = {"cutlass"}
        keys.append(cache_key.cache_key(None))
        monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
        keys.append(cache_key.cache_key(None))

        assert len(set(keys)) == len(keys)
        assert keys[-1] == cache_key.cache_key(None)


def test_the_support_table_of_the_docs_is_that_of_the_dispatch(host):
    page = (Path(__file__).parents[2] / "docs/hardware.md").read_text()
    lines = page[page.index("| op |") :].split("\n\n")[0].splitlines()
    (_, *columns), _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    documented = {
        (op, arch): cell
        for ops, *cells in rows
        for op in ops.split("`, `")
        for column, cell in zip(columns, cells, strict=True)
        for arch in column.split(", ")
    }

    def expected(op, arch):
        choice = dispatch.choose(op, Target(arch, 100, "any"))
        return "CuTe once verified" if choice.is_unverified else {HOPPER: "CuTe", PORTABLE: "Triton"}[choice.kernels]

    assert documented == {(op, arch): expected(op, arch) for op in OPS for arch in {*NAMED_ARCHS, *BLACKWELL.archs}}
    assert "compiled and never run" in page
