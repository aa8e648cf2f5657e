"""Expert layers in plain PyTorch, their float64 oracle, and a way to run a rewritten graph uncompiled."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

import cutlass_ops
from cutlass_ops.lowering.graph_pass import route_graph
from tests.lowering.helpers import BF16, E4M3, tiny_model

G, K, N = 4, 32, 48
ENDS = (5, 5, 6, 16)
FORMS = ("2d-3d", "3d-3d", "3d-2d", "2d-2d")
GPT_OSS_GATE = ("silu gate", "interleaved", "gate limit", "gate alpha", "up offset")


def rewrite_and_run(fn, *args, dynamic=False):
    """The result of the graph as our pass leaves it, run op by op, and the report."""

    def compiler(module, inputs):
        view_to_reshape(module)
        remove_noop_ops(module.graph)
        module.graph.eliminate_dead_code()
        with V.set_fake_mode(detect_fake_mode(inputs)):
            route_graph(module.graph)
        module.recompile()
        return make_boxed_func(module)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    with cutlass_ops.record() as report:
        return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args), report


def folded(report):
    return [call.folded for call in report.rewrites if call.op == "grouped_mm"]


def exact(fn, *args):
    """`fn` in float64. Rows past the last offset are NaN, as PyTorch leaves them unwritten."""
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    with mock.patch("torch._grouped_mm", _plain), mock.patch("torch._scaled_grouped_mm", _plain_scaled):
        return fn(*wide)


def _plain(a, b, offs=None):
    return _plain_scaled(a, b, None, None, offs)


def _plain_scaled(a, b, scale_a, scale_b, offs=None, **_):
    if offs is None:
        return a @ b if scale_a is None else a @ b * scale_a[:, :, None] * scale_b[:, None]
    if a.ndim == 3:
        return _plain_scaled(b.T, a.mT, scale_b, scale_a, offs).T
    spans = [slice(*ends) for ends in zip([0, *offs.tolist()], offs.tolist(), strict=False)]
    if b.ndim == 2:
        out = torch.stack([a[:, span] @ b[span] for span in spans])
        return out if scale_a is None else out * scale_a.view(len(offs), -1, 1) * scale_b.view(len(offs), 1, -1)
    if scale_a is not None:
        a, b = a * scale_a[:, None], b * scale_b[:, None]
    unwritten = a.new_full((len(a) - spans[-1].stop, b.shape[2]), torch.nan)
    return torch.cat([*(a[span] @ weight for span, weight in zip(spans, b, strict=True)), unwritten])


def assert_near(actual, expected, roundings=1):
    """Each rounding to bf16 may cost half a unit in the last place of the largest value."""
    bound = roundings * torch.finfo(BF16).eps / 2 * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=bound, equal_nan=True)


def randn(*shape, dtype=BF16, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def operands(form="2d-3d", dtype=BF16, m=16, n=N, device="cpu"):
    """`a`, `b`, the two scales if they are FP8, and the offsets."""
    a_is_3d, b_is_3d = (side == "3d" for side in form.split("-"))
    a = randn(*[G] * a_is_3d, m, K, dtype=dtype, device=device)
    b = randn(*[G] * b_is_3d, n, K, dtype=dtype, device=device).mT
    ends = {"2d-3d": (*ENDS[:-1], m), "3d-2d": (16, 16, 32, n), "2d-2d": (16, 16, K, K)}.get(form)
    offs = ends and torch.tensor(ends, dtype=torch.int32, device=device)
    if dtype != E4M3:
        return a, b, offs
    sizes = ((m, a_is_3d), (n, b_is_3d))
    shapes = [(G, size) if is_3d else (G * size if form == "2d-2d" else size,) for size, is_3d in sizes]
    return a, b, *(torch.rand(shape, device=device) + 0.5 for shape in shapes), offs


def matmul(*args):
    """On what `operands` gives."""
    return torch._grouped_mm(*args) if len(args) == 3 else torch._scaled_grouped_mm(*args, out_dtype=BF16)


def gate(both):
    first, second = both.chunk(2, dim=-1)
    return F.silu(first) * second


def layer_inputs(tokens=3, experts=G, device="cpu"):
    """The arguments of `sorted_experts` and `batched_experts`, with router scores in place of the choice."""
    gate_up, down = (randn(experts, *shape, device=device) / 4 for shape in [(2 * N, K), (K, N)])
    return randn(tokens, K, device=device), gate_up, down, torch.rand(tokens, experts, device=device)


def with_router(experts, top=2, **options):
    def layer(x, gate_up, down, scores, *biases):
        weights, ids = scores.topk(top)
        return experts(x, gate_up, down, weights.to(x.dtype), ids, *biases, **options)

    return layer


def sort_pairs(ids, experts):
    sorted_ids, order = ids.reshape(-1).sort()
    counts = torch.histc(sorted_ids.float(), bins=experts, min=0, max=experts - 1)
    return sorted_ids, order, counts.cumsum(0, dtype=torch.int32)


def sorted_experts(x, gate_up, down, weights, ids, bias=None):
    """An id of `len(gate_up)` or more stands for an expert on another device."""
    experts, top = gate_up.shape[0], ids.shape[1]
    sorted_ids, order, offs = sort_pairs(ids, experts)
    is_elsewhere = (sorted_ids >= experts)[:, None]
    both = torch._grouped_mm(x[order // top].masked_fill(is_elsewhere, 0), gate_up.mT, offs)
    if bias is not None:
        both = both + bias[sorted_ids.clamp(max=experts - 1)]
    rows = torch._grouped_mm(gate(both.masked_fill(is_elsewhere, 0)), down.mT, offs).masked_fill(is_elsewhere, 0)
    rows = rows * weights.reshape(-1)[order][:, None]
    places = torch.empty_like(order)
    places[order] = torch.arange(order.shape[0], device=x.device)
    return rows[places].view(x.shape[0], top, -1).sum(1)


def batched_experts(x, gate_up, down, weights, ids, bias=None):
    top, ids = ids.shape[1], ids.reshape(-1)
    both = torch.bmm(gate_up[ids], x.repeat_interleave(top, dim=0).unsqueeze(-1)).squeeze(-1)
    if bias is not None:
        both.add_(bias[ids])
    rows = torch.bmm(down[ids], gate(both).unsqueeze(-1)).squeeze(-1) * weights.reshape(-1, 1)
    return rows.view(x.shape[0], top, -1).sum(1)


def tiny_moe(family, implementation, layers=1, device="cpu"):
    """Its router leaves no near ties, so that rounding cannot change a token's experts."""
    from cutlass_ops.bench.workloads import pin_routing

    sizes = {
        "Qwen3Moe": dict(num_experts=16, num_experts_per_tok=8, moe_intermediate_size=64, norm_topk_prob=True),
        "Mixtral": dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64),
    }
    model = tiny_model(family, layers, device, head_dim=64, **sizes[family]).requires_grad_(False)
    model.set_experts_implementation(implementation)
    pin_routing(model)
    return model


class GptOssLayer(torch.nn.Module):
    """transformers' experts, with sums that often pass the limit. It takes the router's scores."""

    def __init__(self, implementation, device="cpu"):
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

        super().__init__()
        config = GptOssConfig(hidden_size=K, intermediate_size=N, num_local_experts=2 * G)
        config._experts_implementation = implementation
        self.experts, self.device = GptOssExperts(config).to(device, BF16).requires_grad_(False), device
        for parameter in self.parameters():
            parameter.normal_()

    def inputs(self, tokens):
        return randn(tokens, K, device=self.device), torch.rand(tokens, 2 * G, device=self.device)

    def forward(self, x, scores):
        weights, ids = scores.topk(4)
        return self.experts(x, ids, weights.to(x.dtype))

    def in_float64(self, x, scores):
        """By transformers' own loop over the experts."""
        wide = copy.deepcopy(self).double()
        wide.experts.config._experts_implementation = "eager"
        return wide(x.double(), scores)
