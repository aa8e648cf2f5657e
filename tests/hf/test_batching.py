"""transformers' continuous batching after `optimize`."""

import collections
import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.model_runner import ModelRunner

import cutlass_ops
from cutlass_ops.hf.batching.batch import Layout
from cutlass_ops.hf.batching.cache import Group
from tests.hf.helpers import count_calls, small_config

NEW, WINDOW = 5, 24
PAGE = "page_size" if "page_size" in transformers.ContinuousBatchingConfig.__dataclass_fields__ else "block_size"
MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {**MIXED_LAYERS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gpt_oss": {**MIXED_LAYERS, "num_local_experts": 2, "num_experts_per_tok": 2},  # with sinks
}


@pytest.fixture(autouse=True)
def quick_stop(monkeypatch):
    """A manager collects garbage as it stops, which takes longer than the rest of a test."""
    monkeypatch.setattr(continuous_api, "gc", type("gc", (), {"collect": staticmethod(lambda: 0)}))


def build(kind, device, dtype=torch.float16, **changes):
    """Its weights are large enough that a wrong key changes the tokens."""
    torch.manual_seed(0)
    config = small_config(kind, initializer_range=0.08, **MODELS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data += 3
    return model.to(device).eval()


def on_our_attention(model):
    model.set_attn_implementation("cutlass_ops")
    cutlass_ops.hf.prepare_batching(model)
    return model


def prompts():
    """One is longer than a batch, one ends its window while it decodes, and two share a prefix."""
    generator = torch.Generator().manual_seed(1)
    tokens = [torch.randint(64, (length,), generator=generator).tolist() for length in (1, 210, WINDOW - 2, 47, 3)]
    return [*tokens, tokens[1][:50] + tokens[4]]


def settings(page=16, **changes):
    small = {"num_blocks": 64, "max_batch_tokens": 200, "return_logprobs": True, PAGE: page}
    return transformers.ContinuousBatchingConfig(**small | changes)


def generate_batch(model, inputs, config=None, **options):
    greedy = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    results = list(model.generate_batch(inputs, greedy, config or settings(), progress_bar=False, **options).values())
    assert [(result.error, len(result.generated_tokens)) for result in results] == [(None, NEW)] * len(inputs)
    return results


def tokens_of(results):
    return [result.generated_tokens for result in results]


@torch.no_grad()
def assert_as_close_as_stock(results, stock):
    """Judges each token and its log-probability by a float32 forward, and allows twice the error of stock's."""
    exact = copy.deepcopy(stock).float()
    for result in results:
        row = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        expected, stocks = (model(row).logits[0, -NEW - 1 : -1].float().log_softmax(-1) for model in (exact, stock))
        chosen, allowed = expected.gather(1, row[0, -NEW:, None])[:, 0], 2 * (stocks - expected).abs().max()
        assert (expected.amax(1) - chosen).max() <= allowed
        assert (chosen.cpu() - torch.tensor(result.logprobs)).abs().max() <= allowed


def slow_paths(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "cutlass_ops"]


def test_after_optimize_it_gives_stocks_tokens_on_our_ops(device, traced, monkeypatch, caplog):
    stock = build("llama", device)
    model = copy.deepcopy(stock)
    assert "continuous batching" in cutlass_ops.optimize(model).on
    calls = count_calls(monkeypatch, "attention", "decode_attention")
    results = generate_batch(model, prompts())
    assert calls["attention"] and calls["decode_attention"] and not slow_paths(caplog)
    assert_as_close_as_stock(results, stock)
    if device == "cpu":  # Another card's rounding may break a tie the other way.
        assert tokens_of(results) == tokens_of(generate_batch(stock, prompts()))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", dict(page=24)),
        ("llama", dict(max_blocks_per_request=0)),
        ("llama", dict(max_blocks_per_request=3)),
        ("llama", dict(num_blocks=14)),
        ("mistral", {}),
        ("gemma2", {}),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_models_and_settings(device, traced, caplog, kind, changes):
    stock = build(kind, device, torch.bfloat16 if kind == "gpt_oss" else torch.float16)
    results = generate_batch(on_our_attention(copy.deepcopy(stock)), prompts(), settings(**changes))
    assert not slow_paths(caplog)
    assert_as_close_as_stock(results, stock)


def test_the_gpu_has_cleared_the_inputs_before_the_first_batch_is_copied(untraced, monkeypatch):
    events = []
    kind = continuous_api.ContinuousBatchingManager
    monkeypatch.setattr(kind, "_create_batch_processor", lambda _: events.append("cleared") or 7, raising=False)
    monkeypatch.setattr(torch.cpu, "synchronize", lambda _: events.append("waited"))
    manager = on_our_attention(build("llama", "cpu")).init_continuous_batching(None, settings())
    assert manager._create_batch_processor() == 7 and events == ["cleared", "waited"]


class Launches(TorchDispatchMode):
    """Notes all that a CUDA graph would keep of each op: its name, its tensors' layouts and its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls, self.reads, self.gathered = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls.append((op, tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride()), (args, kwargs))))
        by_mask = op is torch.ops.aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in args[1])
        if by_mask or op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"):
            self.reads.append(op)
        if op.overloadpacket.__name__ in ("index", "index_select", "clone") and args[0].shape[1:] == (2, 64):
            self.gathered.append(op)
        return result


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_steps_that_share_a_graph_run_the_same_ops_and_read_nothing_on_the_host(monkeypatch, kind):
    """The steps are padded as they are for CUDA graphs, and filed under the keys of transformers' graphs."""
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    steps, start, step = collections.defaultdict(list), ModelRunner.__init__, ModelRunner._forward_process_and_sample

    def padded(runner, *args, **kwargs):
        start(runner, *args, **kwargs)
        runner.pad_inputs = runner.inputs_and_outputs.use_cuda_graph_varlen = True

    def noted(runner, model, batch, *args):
        with Launches() as launches:
            step(runner, model, batch, *args)
        most_queries = batch.get("max_length_q") or batch["max_seqlen_q"]
        steps[most_queries == 1, runner.inputs_and_outputs._get_graph_key()].append(launches)

    monkeypatch.setattr(ModelRunner, "__init__", padded)
    monkeypatch.setattr(ModelRunner, "_forward_process_and_sample", noted)
    stock = build(kind, "cpu")
    config = settings(max_batch_tokens=48, q_padding_interval_size=16, kv_padding_interval_size=256)
    assert_as_close_as_stock(
        generate_batch(on_our_attention(copy.deepcopy(stock)), prompts(), config, warmup=False), stock
    )

    shared = {is_decode for (is_decode, _), same in steps.items() if len(same) > 1}
    assert shared >= ({False, True} if kind == "llama" else {False})
    for (is_decode, _), same in steps.items():
        assert all(each.calls == same[0].calls for each in same)
        assert not same[0].reads
        assert bool(same[0].gathered) == (kind == "mistral" and not is_decode)


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("by_blocks", [False, True])
def test_bad_rows_and_blocks_are_written_to_the_spare_row(device, by_blocks, window):
    def integers(*values):
        return torch.tensor(values, device=device)

    batch = {
        "input_ids": integers([0, 0, 0, 0]), "max_length_q": 1, "max_length_k": 16,
        "cu_seq_lens_q": integers(0, 1, 2, 99), "cu_seq_lens_k": integers(0, 2, 2**30, -7),
        "write_index": [integers(5, -1, 2**40, 12)], "read_index": [integers(4, 5, -3, 2**40)],
        "block_table": integers([[1, -1], [0, 0], [3, 2**30]]) if by_blocks and not window else None,
    }  # fmt: skip
    layout, cache = Layout(batch, Group(0, window, 4, 11), False, 12), torch.zeros(12, 1, 8, device=device)
    layout.write(cache, torch.ones(4, 1, 8, device=device))
    assert cache[:, 0, 0].nonzero().flatten().tolist() == [5, 11]


@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float32, 64), (torch.float16, 20)])
def test_other_models_run_stocks_attention_and_say_why_once(device, traced, caplog, dtype, head_size):
    stock = build("llama", device, dtype, head_dim=head_size)
    stock.set_attn_implementation("sdpa")
    model, inputs = on_our_attention(copy.deepcopy(stock)), prompts()[2:5]
    expected = tokens_of(generate_batch(stock, inputs))
    for _ in range(2):
        assert tokens_of(generate_batch(model, inputs)) == expected
        assert model.config._attn_implementation == "cutlass_ops"
    (message,) = slow_paths(caplog)
    assert f"{head_size} wide in {dtype}" in message


def test_a_kept_manager_is_used_again_and_leaves_generate_as_it_was(device, traced, caplog):
    model, inputs = pickle.loads(pickle.dumps(on_our_attention(build("llama", device)))), prompts()[2:5]
    first = generate_batch(model, inputs, persistent_manager=True)
    kept = model._cached_continuous_batching_manager
    assert tokens_of(generate_batch(model, inputs, persistent_manager=True)) == tokens_of(first)
    assert model._cached_continuous_batching_manager is kept
    assert not cutlass_ops.optimize(model).off and not slow_paths(caplog)
    model.destroy_cached_continuous_batching_manager()


@pytest.mark.gpu
def test_steps_are_captured_unless_the_model_reads_on_the_host(cuda, caplog):
    manager = on_our_attention(build("llama", cuda)).init_continuous_batching(continuous_batching_config=settings())
    assert manager.continuous_batching_config.use_cuda_graph == (True, True)

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stock = build("llama", cuda, rope_parameters=rope)
    assert_as_close_as_stock(generate_batch(on_our_attention(copy.deepcopy(stock)), prompts()), stock)
    assert slow_paths(caplog) == ["continuous batching runs without CUDA graphs: the model reads a tensor on the host"]
