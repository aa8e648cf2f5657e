"""transformers' mixture-of-experts models, and the code that a GPU would run for an expert layer."""

import re

import pytest
import torch

import cutlass_ops
from tests.lowering.expert_helpers import (
    assert_near,
    batched_experts,
    exact,
    folded,
    layer_inputs,
    rewrite_and_run,
    sorted_experts,
    tiny_moe,
    with_router,
)
from tests.lowering.helpers import BF16, KERNEL_CALL, allocations, compile_and_run, worst_row_error, wrapper_lines


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_every_expert_matmul_is_routed(family, implementation):
    model, tokens = tiny_moe(family, implementation), torch.randint(1, 128, (5, 1))

    def logits(tokens):
        return model(tokens, use_cache=False).logits

    result, report = rewrite_and_run(logits, tokens)

    gate_up, _ = folded(report)
    assert {"gather", "silu gate"} <= set(gate_up)
    assert not re.search(r"aten\.(_grouped_mm|sort|histc)\.", report.after)
    assert worst_row_error(result, logits(tokens)) < 2 * torch.finfo(BF16).eps


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("experts", [sorted_experts, batched_experts])
def test_decode_layer_is_five_kernels_and_copies_nothing(experts, tokens):
    def layer(x, gate_up, down, logits):
        return x + with_router(experts, top=8)(x, gate_up, down, logits.softmax(-1))

    args = layer_inputs(tokens, experts=24)
    with torch._inductor.config.patch({"triton.cudagraphs": True, "graph_partition": True}):
        report = cutlass_ops.explain(layer, *args, target="sm90")

    launches = [line for line in wrapper_lines(report) if re.search(r"\.run\(|extern_kernels\.|aten\.", line)]
    # The router's choice, the sort, the two matmuls, and the sum with the residual.
    assert [line.startswith(KERNEL_CALL) for line in launches] == [False, False, True, True, False]
    assert len(re.findall(r"^def partition_\d+\(", report.code, re.M)) == 1
    assert re.search(r"\ba=(reinterpret_tensor\()?arg\d+_1.* b=reinterpret_tensor\(arg\d+_1", launches[2])
    assert allocations(report).count(f"({8 * tokens}, {args[0].shape[1]})") == 1  # the second matmul's result


def test_compiled_layer_on_new_inputs():
    layer = with_router(sorted_experts, top=8)
    compile_and_run(layer, *layer_inputs(experts=12))
    args = layer_inputs(experts=12)

    with torch.compiler.set_stance("fail_on_recompile"):
        result = torch.compile(layer, backend="cutlass_ops", fullgraph=True)(*args)

    assert_near(result, exact(layer, *args), roundings=4)
