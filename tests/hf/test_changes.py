"""Compiled code is shared between layers, tokens and calls. It must never skip what differs between them."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn

import cutlass_ops
from cutlass_ops.hf.generation.graphs import Graphs
from tests.hf.generating import LOGITS, assert_same, inputs, optimized_pair, slow_passes, stock_model
from tests.hf.helpers import row_error

peft = pytest.importorskip("peft")


def down(model):
    return model.model.layers[1].mlp.down_proj


def new_parameter(model):
    down(model).weight = nn.Parameter(-down(model).weight)


def new_storage(model):
    down(model).weight.data = 3 * down(model).weight.data


def new_values(model):
    down(model).weight.data.mul_(-0.5)


def new_attribute(model):
    model.model.layers[1].self_attn.scaling *= 4


def new_hook(model):
    down(model).register_forward_hook(lambda layer, args, out: 0 * out)


def assert_follows(model, stock, change, given):
    """`change` is made between the third and the fourth token."""

    def logits(each):
        def process(tokens, scores):
            if tokens.shape[1] == given["input_ids"].shape[1] + 2:
                change(each)
            return scores

        return torch.stack(each.generate(**given, max_new_tokens=6, logits_processor=[process], **LOGITS).logits)

    assert row_error(logits(model), logits(stock)) < 1e-4, change


def test_a_change_between_two_tokens_or_two_calls_takes_effect(device, traced, caplog):
    model, stock = optimized_pair("llama", device)
    given = inputs(device)
    assert_same(model, stock, given)
    for change in (new_parameter, new_storage, new_values):
        assert_follows(model, stock, change, given)
        for each in (model, stock):
            change(each)
        assert_same(model, stock, given)
    assert len(traced) == 5

    assert_follows(model, stock, new_attribute, given)
    assert len(traced) == 7 and not slow_passes(caplog)  # That layer is now of another kind.
    assert_follows(model, stock, new_hook, given)
    assert_same(model, stock, inputs(device, 256))
    assert all("a Linear has a forward hook" in text for text in slow_passes(caplog))


def test_an_adapter_can_be_switched_between_two_tokens(device, traced, caplog):
    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["down_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(stock_model("llama", device), lora).eval()
    model = copy.deepcopy(stock)
    cutlass_ops.optimize(model)
    assert_follows(model, stock, lambda each: each.base_model.disable_adapter_layers(), inputs(device))
    compiled = len(traced)
    for each in (model, stock):
        each.base_model.enable_adapter_layers()
    assert_same(model, stock, inputs(device))
    assert len(traced) == compiled and not slow_passes(caplog)


class Counting(nn.Identity):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


def test_code_that_a_trace_would_miss_runs_every_time(device, traced, caplog, monkeypatch):
    model, stock = optimized_pair("llama", device)
    llama = transformers.models.llama.modeling_llama
    with monkeypatch.context() as patch:
        patch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        assert_same(model, stock, inputs(device))
    assert "<lambda>" in caplog.text

    calls = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: calls.append(layer is down(model)) and None):
        model.generate(**inputs(device), max_new_tokens=4)
    assert sum(calls) == 4

    model.model.layers[0].mlp.act_fn, Counting.calls = Counting(), 0
    model.generate(**inputs(device), max_new_tokens=4)
    assert Counting.calls == 4 and not traced


def test_a_hook_added_after_dynamo_has_compiled_still_runs():
    model = stock_model()
    cutlass_ops.hf.compile_decode(model)
    step, tokens = model.get_compiled_call(), inputs("cpu")["input_ids"]
    with torch.no_grad(), torch.compiler.set_stance(force_backend="eager"):
        step(tokens, use_cache=False)
        new_hook(model)
        assert torch.equal(step(tokens, use_cache=False).logits, model(tokens).logits)
    torch.compiler.reset()


def test_forward_training_and_saving_are_as_before(device, traced, tmp_path):
    llama = vars(transformers.models.llama.modeling_llama)
    before, stock = dict(llama), stock_model("llama", device)
    model, tokens = copy.deepcopy(stock), inputs(device, 256)["input_ids"]
    cutlass_ops.optimize(model)
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert torch.equal(saved(tokens).logits, stock(tokens).logits)
    assert all(llama[name] is value for name, value in before.items())

    # A reentrant checkpoint runs its forward with gradients off and then on. Both must drop the same values.
    lora = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules=["down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    outputs = []
    mlp = model.get_base_model().model.layers[1].mlp
    mlp.register_forward_hook(lambda layer, args, out: outputs.append(out.detach().clone()))
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert torch.equal(*outputs) and not traced


def test_dropout_is_not_compiled(device, traced):
    model = stock_model("llama", device, attention_dropout=0.5).train()
    assert "random numbers" in cutlass_ops.optimize(model).off["the decode step"]


@pytest.mark.gpu
def test_a_warm_generate_captures_nothing_and_so_leaves_other_threads_alone(cuda, monkeypatch):
    model, _ = optimized_pair("llama", cuda, torch.bfloat16)
    options = inputs(cuda) | {"max_new_tokens": 8}
    captures, capture = [], Graphs._capture
    monkeypatch.setattr(Graphs, "_capture", lambda *args: captures.append(1) or capture(*args))
    want = model.generate(**options)
    assert len(captures) == 2

    errors, stop = [], threading.Event()

    def disturb():
        while not stop.wait(0.0005):
            try:
                torch.multinomial(torch.ones(4, 99, device=cuda), 1).tolist()
                torch.cuda.synchronize()
            except Exception as error:
                errors.append(error)

    (thread := threading.Thread(target=disturb)).start()
    try:
        assert all(torch.equal(model.generate(**options), want) for _ in range(25))
    finally:
        stop.set()
        thread.join()
    assert not errors and len(captures) == 2
