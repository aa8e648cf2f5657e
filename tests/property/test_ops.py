"""Every op on seeded random shapes, strides, dtypes and options, against float64."""

import inspect

import pytest

import cutlass_ops
from cutlass_ops.kernels.runtime.table import OPS as KERNEL_OPS
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from tests.property.cases import VARIANTS, Case, cases_of
from tests.property.dry_run import specs_of

_MOST_FAILURES = 3  # of a variant
# These have tests of their own in tests/ops.
_NOT_DRAWN = "gated_delta_step", "latent_attention"
_NOT_DRAWN_OF = {"attention": ("cu_seqlens", "softcap")}


@pytest.mark.parametrize("variant", VARIANTS)
def test_cases(device, variant, record_property):
    failures, cases, ran = [], cases_of(variant), 0
    while cases and len(failures) < _MOST_FAILURES:
        case, ran = cases.pop(0), ran + 1
        try:
            case.check(device)
        except UnsupportedError:
            raise
        except Exception as error:
            failures.append(f"{case}\n  {type(error).__name__}: {error}")
    record_property("cases_run", (f"cases of the ops on {device}", ran))
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("op", KERNEL_OPS)
def test_hoppers_launchers_take_the_cases(op):
    """They run here on the CPU, and launch nothing."""
    assert any([specs_of(Case(variant, 0)) for variant in VARIANTS if variant.startswith(f"{op}-")])


def test_every_argument_of_every_op_is_drawn():
    public = [getattr(cutlass_ops, name) for name in cutlass_ops.__all__ if name not in _NOT_DRAWN]
    for function in (each for each in public if inspect.isfunction(each) and ".ops." in each.__module__):
        missing = set(inspect.signature(function).parameters) - {"weight", *_NOT_DRAWN_OF.get(function.__name__, ())}
        variants = [variant for variant in VARIANTS if variant.startswith(f"{function.__name__}-")]
        for case in (Case(variant, index) for index in range(20) for variant in variants if missing):
            missing -= {name for name, value in case.inputs.items() if value is not False}
        assert not missing, function.__name__
