"""The pass does the same work for each layer, however many there are. Calls are counted, as a timing would be noisy."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_ops
from cutlass_ops.lowering.graph_pass import route_graph


def modulated(x, condition, layers):
    """adaLN: every layer projects the same activation of one tensor."""
    for u, v, w in layers:
        x = ((x @ v).sin() * (condition.tanh() @ u)) @ w
    return x


def modulated_up_front(x, condition, layers):
    shifts = [condition @ u for u, _, _ in layers]
    for shift, (_, v, w) in zip(shifts, layers, strict=True):
        x = ((x @ v).sin() + shift) @ w
    return x


def gated(x, condition, layers):
    for u, v, w in layers:
        x = x + (F.relu(condition @ u) * (condition @ v)) @ w
    return x


MODELS = [modulated, modulated_up_front, gated]


def traced(model, layers):
    """The graph, and the fake mode of its values."""
    with FakeTensorMode() as mode:
        x, condition, *weights = (torch.empty(16, 16, dtype=torch.bfloat16) for _ in range(2 + 3 * layers))
        return make_fx(model)(x, condition, [weights[3 * i : 3 * i + 3] for i in range(layers)]).graph, mode


def calls_in_pass(model, layers):
    graph, mode = traced(model, layers)
    with cutlass_ops.record() as report, V.set_fake_mode(mode), cProfile.Profile() as profile:
        route_graph(graph)
    assert len(report.rewrites) >= 2 * layers
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("model", MODELS)
def test_the_pass_is_linear(model):
    calls_in_pass(model, 1)  # It fills the caches.

    few, many = (calls_in_pass(model, layers) / layers for layers in (32, 96))

    assert many < 1.05 * few
