"""Counts the kernels that a compiled graph launches, by the layer that each belongs to."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, scheduler
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from cutlass_ops.kernels.common.attention.arguments import AttentionArguments
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.kernels.sm90.prefill.config import PrefillSpec
from cutlass_ops.lowering.inspection.origins import module_of
from cutlass_ops.lowering.inspection.sizes import sized
from cutlass_ops.lowering.inspection.work import named_arguments, operator_of
from cutlass_ops.lowering.nodes import is_view
from cutlass_ops.report.words import layer_of


def launches_by_layer(graph: Any, target: Target | None) -> Counter[str]:
    """Takes Inductor's scheduled graph. A library's call counts as one launch. "" stands for outside any layer."""
    counts: Counter[str] = Counter()
    for kernel in graph.scheduler.nodes:
        operation = getattr(kernel, "node", None)
        call = getattr(operation, "fx_node", None)
        is_idle = isinstance(kernel, scheduler.NopKernelSchedulerNode) or isinstance(operation, ir.MultiOutput)
        if is_idle or (call and (is_view(call) or not isinstance(call.meta.get("val"), (Tensor, list, tuple)))):
            continue
        origins = [call] if call else [x for part in kernel.get_nodes() for x in part.node.get_origins()]
        layers = (layer_of(module_of(node)) for node in sorted(origins, reverse=True) if module_of(node))
        counts[next(layers, "")] += _launches_of(call, target) if call and target else 1
    return counts


class _CountingPlan(Plan):
    count = 0

    def launch(self, spec: Any, arguments: tuple[Any, ...]) -> None:
        """One spec of attention may also hold a kernel that reads the mask first, and one that combines splits."""
        self.count += 1
        if isinstance(arguments, AttentionArguments):
            self.count += spec.features.mask is not None and not getattr(arguments.work, "is_planned", 0)
            self.count += arguments.work.record_count > 0
        elif isinstance(spec, PrefillSpec):
            self.count += bool(spec.planned and spec.features.mask)

    def call(self, function: Callable[..., Any], *arguments: Any, by_address: bool = False) -> None:
        # The strides here are those before the lowering, which lays an operand out so that it needs no copy.
        self.count += function is not Tensor.copy_


def _launches_of(call: Node, target: Target) -> int:
    """An op of ours is planned as it would be on the card, since some take several kernels."""
    operator = operator_of(call)
    if operator is None or (kernels := dispatch.choose(operator.name, target).kernels) is None:
        return 1
    given, plan = sized(named_arguments(call)), _CountingPlan(torch.device("cuda"), target)
    with unset_fake_temporarily():
        planned = operator.call(**tree_map_only(Tensor, plan.stand_in, dict(given)))
        try:
            outs = [plan.empty(*output) for output in planned.check()]
            planned.launch(kernels.module(operator.name).launch, plan, *outs)
        except (UnsupportedError, ValueError):  # It runs on other kernels, or a size depends on the data.
            return 1
    return plan.count
