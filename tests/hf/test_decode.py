"""`compile_decode`, against the model as it was. On a CPU, a replay runs the captured call again."""

import copy
import io
import logging

import pytest
import torch
import transformers

from cutlass_ops.hf import compile_decode, decode, prepare
from cutlass_ops.hf.capture import Captured
from cutlass_ops.lowering.backend import Backend
from tests.hf import checkpoints
from tests.hf.helpers import generate, model_pair, prompt, row_error

TOLERANCE = 2**-5  # two layers in bf16
STATIC = {"cache_implementation": "static"}
STEPS = 5


@pytest.fixture(autouse=True)
def fresh_compiler(caplog):
    caplog.set_level(logging.INFO, "cutlass_ops")
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def events(monkeypatch):
    """What was compiled, by its mode, and what was captured and replayed."""
    events = []

    class Again:
        works_on = staticmethod(lambda device: True)

        def __init__(self, call, device):
            events.append("capture")
            self.call, self.logits = call, None

        def replay(self):
            events.append("replay")
            outputs = self.call()
            self.logits = outputs.logits if self.logits is None else self.logits.copy_(outputs.logits)
            outputs.logits = self.logits
            return outputs

    monkeypatch.setattr(decode, "Captured", Again)
    monkeypatch.setattr(Backend, "__call__", lambda self, graph, inputs, mode=None: events.append(mode) or graph)
    monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", lambda *args: True)
    return events


def replaying_pair(kind="llama", **changes):
    model, stock = model_pair(kind, **changes)
    compile_decode(model)
    return model, stock


def test_each_call_checks_one_step_and_replays_the_rest(events):
    model, stock = replaying_pair()
    replayed = ["capture"] + ["replay"] * (STEPS - 2)
    assert row_error(*generate(model, stock, prompt(5), STEPS, **STATIC)) < TOLERANCE
    assert events == [None, *replayed]

    events.clear()
    for each in (model, stock):
        each.lm_head.weight = torch.nn.Parameter(-each.lm_head.weight)
    assert row_error(*generate(model, stock, prompt(2), STEPS, **STATIC)) < TOLERANCE
    assert events == replayed


def test_beam_search_is_not_replayed_on_a_cache_that_it_replaced(events):
    model, _ = replaying_pair(num_hidden_layers=1)
    options = dict(**prompt(5), max_new_tokens=STEPS, num_beams=2, do_sample=False, **STATIC)
    ours = model.float().generate(**options)

    del model.get_compiled_call
    assert torch.equal(
        ours, model.generate(**options, compile_config=transformers.CompileConfig(backend="eager", mode=None))
    )
    assert "capture" not in events


def count_steps(norm, x):
    norm.steps = [*norm.steps[:1], x]
    return x


class Changed(torch.nn.Module):
    def __init__(self, norm, first):
        super().__init__()
        self.norm, self.first, self.steps = norm, first, []

    def forward(self, x):
        return self.norm(self.first(self, x))


UNREPLAYABLE = {
    "changes an attribute": count_steps,
    "one graph": lambda _, x: (torch._dynamo.graph_break(), x)[1],
    "values on the host": lambda _, x: x + 0 * x.long().max().item(),
    "more than one device": lambda _, x: (torch.ones(1, device="meta"), x)[1],
}


@pytest.mark.parametrize("reason", [*UNREPLAYABLE, "sliding window", "forward hook"])
def test_a_step_that_does_more_than_a_graph_would_is_not_replayed(events, caplog, reason):
    window = {"sliding_window": 64 if reason == "sliding window" else None}
    model, stock = replaying_pair("mistral", num_hidden_layers=1, **window)
    if reason in UNREPLAYABLE:
        model.model.norm = Changed(model.model.norm, UNREPLAYABLE[reason])
    if reason == "forward hook":
        model.model.norm.register_forward_hook(lambda *args: None)

    assert row_error(*generate(model, stock, prompt(5), 3, **STATIC)) < TOLERANCE
    assert "capture" not in events and "reduce-overhead" in events
    assert caplog.text.count("not replayed") == 1 and reason in caplog.text


def test_a_compile_config_is_obeyed(events):
    model, stock = replaying_pair(num_hidden_layers=1)
    config = transformers.CompileConfig(backend="cutlass_ops", mode="max-autotune")
    assert row_error(*generate(model, stock, prompt(5), 3, compile_config=config, **STATIC)) < TOLERANCE
    assert events == ["max-autotune"]
    with pytest.raises(TypeError, match="model is of type Linear"):
        compile_decode(model.lm_head)


def test_a_copy_or_a_pickle_runs_its_own_weights(tmp_path):
    model, _ = checkpoints.fine_grained(tmp_path)
    prepare(model)
    compile_decode(model)
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        layer = other.model.layers[0].mlp.up_proj
        layer.weight.data = torch.zeros_like(layer.weight)
        layer.bias = None
        assert other.get_compiled_call.args[0] is other and not layer(torch.ones(1, 256).bfloat16()).any()


@pytest.mark.gpu
def test_on_the_gpu_it_matches_the_model_in_flat_memory(cuda, monkeypatch):
    replays, replay = [], Captured.replay
    monkeypatch.setattr(Captured, "replay", lambda self: replays.append(1) or replay(self))
    model, stock = replaying_pair()
    model.to(cuda).set_attn_implementation("cutlass_ops")

    reserved = []
    for padding in range(6):
        with torch.cuda.stream(torch.cuda.Stream() if padding == 1 else None):
            assert row_error(*generate(model, stock, prompt(padding), STEPS, **STATIC)) < TOLERANCE
        reserved.append(torch.cuda.memory_reserved())

    assert len(replays) == 6 * (STEPS - 2)
    assert reserved[-1] <= reserved[2]
