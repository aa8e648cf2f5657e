"""A patch of PyTorch's internals applies only where it is needed, and costs a warning if it no longer fits."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import memory
from torch._inductor.scheduler import ForeachKernelSchedulerNode
from torch.testing._internal.two_tensor import TwoTensor
from torch.torch_version import TorchVersion

from cutlass_ops.lowering import patches
from tests.lowering.helpers import BF16, compile_and_run, half, routed, worst_row_error

PACKAGE = patches.__name__


def step(x, weight, cache, pair):
    q = F.linear(x, weight).view(2, 1, 1, 64)
    return F.scaled_dot_product_attention(q, cache, cache), pair.clone().a


def assert_warns_and_is_right(*names):
    inputs = half(2, 64), half(64, 64), torch.randn(2, 1, 32, 64, dtype=BF16), TwoTensor(torch.ones(2), torch.ones(2))
    with pytest.warns(RuntimeWarning) as caught, torch.no_grad():
        (actual, _), report = compile_and_run(step, *inputs)

    assert set(re.findall(r"without its (\w+) patch", " ".join(str(each.message) for each in caught))) == set(names)
    assert routed(report) == [("mm",), ("decode_attention",)]
    assert worst_row_error(actual, step(*inputs)[0]) < 0.02


def test_patches_whose_imports_fail():
    names = ["peak_memory", "read_back", "small_kernels", "unwrapping"]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, f"{PACKAGE}.{name}", None)
        assert_warns_and_is_right(*filter(patches.is_needed, names))


def test_a_function_with_another_argument_and_a_hook_that_is_gone(monkeypatch):
    monkeypatch.setattr(memory, "reorder_for_peak_memory", lambda nodes, *others: nodes)
    monkeypatch.setattr(memory, "prepare_planning_info", lambda nodes, buffers, fused, inputs, outputs, more: None)
    monkeypatch.delattr(ForeachKernelSchedulerNode, "group_algorithm_for_combo_kernels")

    assert_warns_and_is_right("peak_memory", "small_kernels")


def test_scheduler_nodes_that_have_changed(monkeypatch):
    from cutlass_ops.lowering.patches import peak_memory, small_kernels

    broken = mock.Mock(side_effect=AttributeError("'SchedulerNode' object has no attribute 'group'"))
    monkeypatch.setattr(peak_memory, "_sunk", broken)
    monkeypatch.setattr(small_kernels, "_groups", broken)

    assert_warns_and_is_right("peak_memory", "small_kernels")


@pytest.mark.parametrize("name", ["aot_dtypes", "read_back", "unwrapping"])
@pytest.mark.parametrize(("version", "is_applied"), [("2.11.0+cu128", True), ("2.14.0", False), ("3.0.0", False)])
def test_a_patch_is_applied_only_to_the_versions_that_need_it(name, version, is_applied, monkeypatch):
    module = mock.Mock()
    monkeypatch.setitem(sys.modules, f"{PACKAGE}.{name}", module)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))

    patches.apply(name)

    assert module.apply.called == is_applied


def test_nothing_else_in_the_backend_patches():
    folder = Path(patches.__file__).parent
    others = [path for path in folder.parent.rglob("*.py") if folder not in path.parents]

    assert others and not [path.name for path in others if "mock.patch" in path.read_text()]
