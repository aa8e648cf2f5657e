"""What the pass says through `logging`, and what the kernels are called in a profile."""

import logging
import re

import pytest
import torch
from torch._inductor import config

import cutlass_ops
from tests.card import RUNS_HOPPER_KERNELS
from tests.helpers import kernels_launched
from tests.lowering.helpers import BF16, half, matmul_inputs
from tests.lowering.test_inspection import block, line_of


@pytest.mark.parametrize(("level", "count"), [(logging.WARNING, 0), (logging.INFO, 1), (logging.DEBUG, 3)])
def test_decisions_are_logged_with_no_report_open(caplog, capsys, level, count):
    def layer(x, w, q):
        return x @ w.t(), torch.nn.functional.scaled_dot_product_attention(q, q, q)

    with caplog.at_level(level, logger="cutlass_ops"), config.patch(fx_graph_cache=False):
        torch.compile(layer, backend="cutlass_ops")(half(8, 64), half(32, 64), torch.randn(1, 2, 4, 8))

    source = line_of(layer, "return")
    expected = [
        f"{source}: routed to mm (reference)",
        f"{source}: aten._scaled_dot_product_flash_attention_for_cpu is left to stock: "
        "the inputs are torch.float32, not bf16 or fp16",
        "compiled a graph: 1 routed, 1 left to stock",
    ]
    assert [record.message for record in caplog.records if record.name == "cutlass_ops"] == expected[3 - count :]
    assert not capsys.readouterr().out


@pytest.mark.gpu
def test_profile_names_the_kernels_that_the_report_names(cuda):
    args = matmul_inputs(m=16, n=256, k=512, device=cuda), torch.randn(2, 4, 4, 64, dtype=BF16, device=cuda)
    compiled = torch.compile(block, backend="cutlass_ops")
    with cutlass_ops.record() as report:
        compiled(*args)

    names = [name for name in kernels_launched(lambda: compiled(*args)) if "cutlass" in name.lower()]

    assert len(report.rewrites) == 2 and len(names) >= 2, names
    assert all(name.startswith("cutlass_ops_") for name in names), names
    if RUNS_HOPPER_KERNELS:
        for call in report.rewrites:
            kind = re.match(r"\w+?_(?=\d+x\d+)", call.kernel)[0]  # such as "sm90_gemm_", and then its tile
            assert any(re.match(rf"cutlass_ops_{kind}\d+x\d+", name) for name in names), (call.kernel, names)
