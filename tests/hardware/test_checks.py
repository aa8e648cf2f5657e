"""The checks of `doctor --verify`, and the kernels of `warm`, against what the real launchers ask for."""

import contextlib
from dataclasses import replace

import pytest
import torch

from cutlass_ops import settings
from cutlass_ops.cli.doctor import attention_checks, matmul_checks, row_checks, verify
from cutlass_ops.kernels.runtime import dispatch, table
from cutlass_ops.kernels.runtime.target import Target, named_target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.ops import mm, packed_layout
from cutlass_ops.tuning.accuracy import Draw, WrongResultError
from tests.kernels.dry_run import launches_on

CUTE = [(kernels.archs[0], op) for kernels in (table.HOPPER, table.BLACKWELL) for op in table.OPS if kernels.has(op)]


class Blank(Draw):
    """Memory that is never touched costs nothing."""

    def normal(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def integers(self, shape, dtype, *_):
        return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("arch, op", CUTE)
def test_the_checks_make_the_launchers_ask_for_every_listed_kernel(monkeypatch, arch, op):
    monkeypatch.setattr(packed_layout, "check_integers", lambda *_, **__: None)
    specs = table.cute_kernels(arch).specs(op, arch)

    with launches_on(Target(arch, 2, "small")) as launches:
        for check in verify._MAKERS.get(op, matmul_checks.checks)(op, specs, 2):
            with check.with_config(), contextlib.suppress(*[UnsupportedError] * check.is_optional):
                check.call(Blank("cpu"))()

    assert specs
    assert not set(specs) - {launch.spec for launch in launches}


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm110"])
@pytest.mark.parametrize("op", ["scaled_mm", "grouped_mm", "grouped_mm_list"])
def test_every_config_is_verified(arch, op):
    configs = {spec.config for spec in table.cute_kernels(arch).specs(op, arch) if hasattr(spec, "config")}

    assert {check.config for check in verify.checks_for(op, named_target(arch))} == configs | {None}


def test_decode_is_verified_with_a_window_and_a_scale_in_each_dtype():
    checks = verify.checks_for("decode_attention", named_target("sm100"))
    caches = {check.features.cache for check in checks if {"window", "scale"} <= dict(check.options).keys()}

    assert caches >= {torch.bfloat16, torch.float16, torch.float8_e4m3fn}


def test_the_references_pass_their_own_checks(host):
    """They give -inf, rows of zeros and one-element results, and are given NaN in unused slots."""
    card = named_target("sm100")
    grouped = next(check for check in verify.checks_for("grouped_mm", card) if "whole epilogue" in check.name)
    decode = attention_checks.decode_checks("decode_attention", table.BLACKWELL.specs("decode_attention", "sm100"), 2)
    tensorwise = row_checks.Rows(op="quantize", name="", k=40, granularity="tensor", norm=False)

    for check in (replace(grouped, n=40, k=32), replace(next(decode), lengths=(48, 0, 1)), tensorwise):
        check.run("cpu", "reference")


def one_value(out, run):
    out[2, 7] += out.abs().max() / 8


def one_nan(out, run):
    out[-1, -1] = torch.nan


def a_race(out, run):
    out[0, 0] *= 1 + 2**-7 * (run == 2)


@pytest.mark.parametrize(
    "fault, message", [(one_value, r"1 of .* at \[2, 7\]"), (one_nan, "nan"), (a_race, "two diff")]
)
def test_a_faulty_kernel_fails(host, fault, message, monkeypatch):
    check, runs = next(check for check in verify.checks_for("mm", named_target("sm100")) if check.is_optional), []

    def run(out, a, b, bias, residual):
        fault(out.copy_(mm.OPERATOR.reference(a, b, bias, "gelu", residual)), len(runs))
        runs.append(out)

    def launch(plan, request):
        (bias,), residual = (operand.content for operand in request.epilogue.operands)
        plan.call(run, request.out, request.a, request.weights[0].data, bias, residual)

    monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: launch if settings.kernels() == "cute" else None)
    with pytest.raises(WrongResultError, match=message):
        check.run("cpu", "cute")
