"""The named backend, `enable()`, the settings, and the user's own passes."""

import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import named_target
from cutlass_ops.lowering.registration import ENTRY_POINT
from tests.lowering.helpers import (
    BF16,
    KERNEL_CALL,
    assert_close_fp32,
    compile_and_run,
    eager,
    fp8,
    linear,
    matmul_inputs,
    only_reason,
    run_python,
)

aten = torch.ops.aten
HOOKS = ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"]


def tensorwise_inputs():
    """Stock PyTorch can run these on a CPU."""
    return fp8(8, 64), fp8(32, 64), torch.tensor(0.5), torch.tensor(0.25)


def relu_layer(*args):
    return F.relu(linear(*args))


def relu_to_sigmoid(graph):
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = aten.sigmoid.default


def test_name_is_known_without_loading_the_compiler_at_import():
    output = run_python("""
        import sys, torch, cutlass_ops
        print("torch._dynamo" in sys.modules, "cutlass" in sys.modules)
        print(torch.compile(lambda x: x.t(), backend="cutlass_ops")(torch.ones(2, 3)).shape)
    """)

    assert output.splitlines() == ["False False", "torch.Size([3, 2])"]


def test_installed_entry_point_needs_no_import(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"][ENTRY_POINT.group] == {ENTRY_POINT.name: ENTRY_POINT.value}
    installed = tmp_path / "stand_in-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{ENTRY_POINT.group}]\n{ENTRY_POINT.name} = {ENTRY_POINT.value}\n")

    output = run_python(
        """
        import sys, torch
        sys.path.append(sys.argv[1])
        print(torch.compile(lambda x: x.t(), backend="cutlass_ops")(torch.ones(2, 3)).shape)
        """,
        tmp_path,
    )

    assert output == "torch.Size([3, 2])"


@pytest.mark.parametrize(
    ("chosen", "setting"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"options": {"coordinate_descent_tuning": True}}, "coordinate_descent_tuning"),
    ],
    ids=["mode", "options"],
)
def test_mode_and_options_reach_inductor(chosen, setting):
    seen = []

    def look(graph):
        seen.append(torch._inductor.config.get_config_copy()[setting])

    args = matmul_inputs()
    with torch._inductor.config.patch(post_grad_custom_pre_pass=look):
        result, report = compile_and_run(linear, *args, **chosen)

    assert seen == [True]
    assert len(report.rewrites) == 1
    assert_close_fp32(result, eager(linear, *args))


def test_reset_frees_the_cuda_graphs():
    compile_and_run(linear, *matmul_inputs(), mode="reduce-overhead")

    with mock.patch("torch._inductor.cudagraph_trees.reset_cudagraph_trees") as free:
        torch.compiler.reset()

    free.assert_called()


def test_unknown_option_is_refused():
    with pytest.raises(Exception, match="Unexpected optimization option no_such_thing"):
        compile_and_run(linear, *matmul_inputs(), options={"no_such_thing": 1})


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("set_in", ["options", "config", "options, with enable()"])
def test_users_pass_runs_before_ours(hook, set_in):
    args = matmul_inputs()
    if set_in.endswith("enable()"):
        cutlass_ops.enable()
    backend = "inductor" if set_in.endswith("enable()") else "cutlass_ops"
    in_config, in_options = ({hook: relu_to_sigmoid}, {}) if set_in == "config" else ({}, {hook: relu_to_sigmoid})

    with torch._inductor.config.patch(in_config), cutlass_ops.record() as report:
        result = torch.compile(relu_layer, backend=backend, options=in_options)(*args)

    assert [call.folded for call in report.rewrites] == [()]
    assert_close_fp32(result, eager(linear, *args).sigmoid())


def test_users_pass_may_leave_its_nodes_unfinished():
    def double_the_scale(graph):
        (matmul,) = graph.find_nodes(op="call_function", target=aten._scaled_mm.default)
        with graph.inserting_after(matmul):  # Out of order, and with no fake value.
            matmul.update_arg(2, graph.call_function(aten.mul.Tensor, (matmul.args[2], 2.0)))

    args = matmul_inputs()
    result, report = compile_and_run(linear, *args, options={"post_grad_custom_post_pass": double_the_scale})

    assert len(report.rewrites) == 1
    assert_close_fp32(result, 2 * eager(linear, *args))


def test_enable_and_disable():
    args = tensorwise_inputs()

    def routed():
        torch.compiler.reset()
        with cutlass_ops.record() as report:
            assert_close_fp32(torch.compile(linear)(*args), eager(linear, *args))
        return len(report.rewrites), KERNEL_CALL in report.code

    assert routed() == (0, False)
    cutlass_ops.enable()
    cutlass_ops.enable()
    assert routed() == (1, True)
    cutlass_ops.disable()
    assert routed() == (0, False)


def test_enable_keeps_the_pass_of_another_library():
    class Theirs(CustomGraphModulePass):
        def __call__(self, module):
            relu_to_sigmoid(module.graph)

        def uuid(self):
            return "theirs"

    args, theirs = matmul_inputs(), Theirs()
    init_backend_registration()
    with mock.patch.dict(custom_backend_passes, cpu=theirs):
        cutlass_ops.enable()
        result = torch.compile(relu_layer)(*args)
        cutlass_ops.disable()
        assert custom_backend_passes["cpu"] is theirs

    assert_close_fp32(result, eager(linear, *args).sigmoid())


def test_enable_with_the_named_backend_reports_each_call_once():
    def layer(args, q):
        return linear(*args), F.scaled_dot_product_attention(q, q, q)

    cutlass_ops.enable()
    _, report = compile_and_run(layer, matmul_inputs(), torch.randn(1, 2, 4, 8))

    assert (report.graphs, len(report.rewrites), len(report.skipped)) == (1, 1, 1)


def test_enable_reaches_other_threads():
    output = run_python("""
        import threading, torch, cutlass_ops
        from tests.lowering.helpers import linear, matmul_inputs
        cutlass_ops.enable()
        with cutlass_ops.record() as report:
            thread = threading.Thread(target=torch.compile(linear), args=matmul_inputs())
            thread.start()
            thread.join()
        print(len(report.rewrites), "cutlass_ops_scaled_mm" in report.code)
    """)

    assert output == "1 True"


def test_route_never(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "never")

    assert only_reason(cutlass_ops.explain(linear, *tensorwise_inputs())) == "CUTLASS_OPS_ROUTE is never"


def test_bad_route_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "sometimes")

    with pytest.raises(Exception, match="CUTLASS_OPS_ROUTE is 'sometimes'"):
        torch.compile(linear, backend="cutlass_ops")(*tensorwise_inputs())


def test_a_cpu_stays_stock_by_default(default_route):
    args = tensorwise_inputs()

    result, report = compile_and_run(linear, *args)

    assert "not on an NVIDIA GPU" in only_reason(report)
    assert KERNEL_CALL not in report.code
    assert_close_fp32(result, eager(linear, *args))


def test_forced_reference_is_not_routed_to(default_route, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "reference")

    assert "is reference" in only_reason(cutlass_ops.explain(linear, *matmul_inputs(), BF16, target="sm90"))


def test_stock_stays_where_it_is_faster(default_route):
    def layer(args, q, k):
        k = k.repeat_interleave(2, dim=1)
        return linear(*args, BF16, use_fast_accum=True), F.scaled_dot_product_attention(q, k, k)

    target = named_target("sm90")
    matmul, attention = (dispatch.kernel_module(op, target) for op in ("scaled_mm", "decode_attention"))
    q, k = torch.randn(2, 6, 1, 64, dtype=BF16), torch.randn(2, 3, 40, 64, dtype=BF16)
    torch._dynamo.mark_dynamic(k, 2)
    with (
        mock.patch.object(matmul, "loses_to_stock", autospec=True, return_value="slow matmul") as matmul_rule,
        mock.patch.object(attention, "loses_to_stock", autospec=True, return_value="slow attention") as attention_rule,
    ):
        report = cutlass_ops.explain(layer, matmul_inputs(), q, k, target="sm90")

    assert sorted(call.reason for call in report.skipped) == ["slow attention", "slow matmul"]
    matmul_rule.assert_called_once_with(
        target,
        op="scaled_mm",
        m=8,
        n=32,
        k=64,
        fast_accum=True,
        rowwise=True,
        dtype=torch.float8_e4m3fn,
        blockwise=False,
        has_scales=False,
    )
    attention_rule.assert_called_once_with(
        target, batch=2, heads=6, kv_heads=3, queries=1, length=40, head_size=64, masked=False, saves_copy=True
    )


def test_steps_aside_for_cpp_wrapper():
    with torch._inductor.config.patch(cpp_wrapper=True):
        report = cutlass_ops.explain(linear, *tensorwise_inputs())

    assert "cpp_wrapper" in only_reason(report)
    assert "scaled_mm" in report.code and KERNEL_CALL not in report.code
