import inspect
import math
import re

import numpy as np
import pytest
import torch

import cutlass_ops
from cutlass_ops.compat import flash_attn_with_kvcache
from cutlass_ops.compat.kvcache import attend
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INT32,
    Expected,
    Guarded,
    assert_matches,
    assert_refused,
    assert_replays_follow,
    attention_oracle,
    blank,
    case_name,
    same_bits,
    to_device,
    tokens_before_heads,
)  # fmt: skip

HEADS, KV_HEADS, D, CAPACITY = 4, 2, 64, 96


def make(
    device, *, queries=1, new=None, lengths=(40, 0, 61), page=None, rows=None, leftpad=None, rotary=None, alibi=None,
    layout=None, seed=0, **options,
):  # fmt: skip
    """The call's arguments. Every slot that holds no token is NaN."""
    rng = torch.Generator().manual_seed(seed)
    batch = len(lengths)

    def tokens(*shape):
        return torch.randn(*shape, D, generator=rng).to(BF16)

    inputs = {"q": tokens(batch, queries, HEADS), "cache_seqlens": torch.tensor(lengths, dtype=INT32)}
    shape = (batch + 2, CAPACITY)
    if page is not None:
        shape = (batch * CAPACITY // page + 2, page)
        inputs["block_table"] = torch.randperm(shape[0], generator=rng)[2:].view(batch, -1).int()
    for name, values in (("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
        if values is not None:
            inputs[name] = torch.tensor(values, dtype=INT32)
    both = torch.full((*shape, 2, KV_HEADS, D), math.nan, dtype=BF16)
    for b, length in enumerate(lengths):
        for position in range(leftpad[b] if leftpad else 0, min(length, CAPACITY)):
            if place := place_of(inputs, shape, b, position):
                both[place] = tokens(2, KV_HEADS)
    if new is not None:
        inputs |= {"k": tokens(batch, new, KV_HEADS), "v": tokens(batch, new, KV_HEADS)}
    if rotary is not None:
        angles = 7 * torch.rand(CAPACITY, rotary // 2, generator=rng)
        inputs |= {"rotary_cos": angles.cos().to(BF16), "rotary_sin": angles.sin().to(BF16)}
    if alibi is not None:
        inputs["alibi_slopes"] = torch.rand({"head": (HEADS,), "each": (batch, HEADS)}[alibi], generator=rng) / 4
    arrange = {None: torch.Tensor.contiguous, "packed": lambda x: x, "heads-first": tokens_before_heads}[layout]
    k_cache, v_cache = map(arrange, both.to(device).unbind(2))
    return to_device(inputs | options, device) | {"k_cache": k_cache, "v_cache": v_cache}


def place_of(inputs, shape, b, position):
    """A token's row and slot, or None if it has none."""
    if not 0 <= position < CAPACITY:
        return None
    row = int(inputs["cache_batch_idx"][b]) if "cache_batch_idx" in inputs else b
    if "block_table" in inputs:
        row = int(inputs["block_table"][b, position // shape[1]])
    return (row, position % shape[1]) if 0 <= row < shape[0] else None


def rotated(x, inputs, position):
    """One token's heads, with each pair as a complex number."""
    if "rotary_cos" not in inputs:
        return x
    position = min(max(position, 0), CAPACITY - 1)
    turn = torch.complex(inputs["rotary_cos"][position].double(), inputs["rotary_sin"][position].double())
    pair = torch.arange(len(turn))
    first, second = (2 * pair, 2 * pair + 1) if inputs.get("rotary_interleaved", True) else (pair, pair + len(turn))
    x = x.double()
    turned = torch.complex(x[:, first], x[:, second]) * turn
    x[:, first], x[:, second] = turned.real, turned.imag
    return x.to(BF16)


def oracle(inputs):
    """The output, the log-sum-exp and both caches after the call, by FlashAttention's documented rules."""
    inputs = to_device(inputs, "cpu")
    q, caches = inputs["q"].clone(), [inputs[name].clone() for name in ("k_cache", "v_cache")]
    batch, queries = q.shape[:2]
    new = inputs["k"].shape[1] if "k" in inputs else 0
    causal, (left, right) = inputs.get("causal", False), inputs.get("window_size", (-1, -1))
    left, right = (-1 if size >= CAPACITY else size for size in (left, right))
    dense = torch.zeros(2, batch, CAPACITY, KV_HEADS, D, dtype=BF16)
    mask = torch.zeros(batch, HEADS, queries, CAPACITY, dtype=torch.float64)
    for b, start in enumerate(inputs["cache_seqlens"].tolist()):
        for i in range(new):
            if place := place_of(inputs, caches[0].shape, b, start + i):
                caches[0][place], caches[1][place] = rotated(inputs["k"][b, i], inputs, start + i), inputs["v"][b, i]
        for i in range(queries):
            q[b, i] = rotated(q[b, i], inputs, start + i if causal or (left, right) != (-1, -1) else start)
        first = int(inputs["cache_leftpad"][b]) if "cache_leftpad" in inputs else 0
        length = min(start + new, CAPACITY)
        for position in range(max(first, 0), length):
            if place := place_of(inputs, caches[0].shape, b, position):
                dense[0, b, position], dense[1, b, position] = caches[0][place], caches[1][place]
        j, own = torch.arange(CAPACITY), torch.arange(queries)[:, None] + length - queries
        hidden = (j < first) | (j >= length) | (causal & (j > own))
        hidden |= ((left >= 0) & (j < own - left)) | ((right >= 0) & (j > own + right))
        if "alibi_slopes" in inputs:
            is_causal = left < 0 and (causal or right == 0)  # as set_params_fprop has it, for Mask::apply_mask
            steps = j - first if is_causal else -(own - j).abs()
            mask[b] += inputs["alibi_slopes"].expand(batch, HEADS)[b, :, None, None].double() * steps
        mask[b].masked_fill_(hidden, -math.inf)
    options = {"mask": mask, "scale": inputs.get("softmax_scale"), "softcap": inputs.get("softcap")}
    out, lse = attention_oracle(q.transpose(1, 2), *dense.transpose(2, 3), **options)
    lse = Expected(lse.value.masked_fill(lse.value.isneginf(), math.inf), lse.slack)
    return Expected(out.value.transpose(1, 2), out.slack.transpose(1, 2)), lse, *caches


def check(inputs, function=flash_attn_with_kvcache):
    expected_out, expected_lse, k_cache, v_cache = oracle(inputs)
    before = {name: inputs[name].clone() for name in ("q", "k", "cache_seqlens") if name in inputs}
    out, lse = function(**inputs, return_softmax_lse=True)
    assert (out.dtype, lse.dtype) == (BF16, FP32) and out.is_contiguous() and lse.is_contiguous()
    assert_matches(out, expected_out)
    assert_matches(lse, expected_lse, "log-sum-exp")
    assert same_bits((inputs["k_cache"].cpu(), inputs["v_cache"].cpu()), (k_cache, v_cache))
    assert all(same_bits(inputs[name], value) for name, value in before.items())


CASES = [
    {},
    dict(queries=4),
    dict(queries=4, causal=True, lengths=(40, 2, 96), softmax_scale=0.3),
    dict(queries=4, window_size=(7, 0)),
    dict(queries=4, window_size=(7, -1)),
    dict(queries=4, window_size=(0, 2)),
    dict(queries=4, window_size=(-1, 3)),
    dict(queries=4, window_size=(5, 2), causal=True, num_splits=3),
    dict(queries=4, softcap=1.5),
    dict(queries=4, alibi="head", window_size=(9, 1)),
    dict(new=1, rotary=64),
    dict(queries=4, new=4, rotary=32, causal=True),
    dict(queries=4, new=4, rotary=32, window_size=(9, -1), rotary_interleaved=False),
    dict(queries=4, new=2, rotary=64, rotary_interleaved=False, layout="packed"),
    dict(queries=4, new=4, rotary=32, causal=True, page=16, lengths=(14, 0, 92)),
    dict(queries=4, new=4, page=24, lengths=(22, 0, 92), layout="heads-first"),
    dict(queries=4, new=4, rows=(4, 0, 2), layout="packed"),
    dict(queries=4, rows=(4, 0, 2), leftpad=(3, 0, 61), layout="heads-first"),
    dict(queries=4, new=4, leftpad=(33, 0, 5), rotary=32, causal=True, alibi="each"),
    dict(queries=35),
    dict(queries=35, new=35, rotary=64, causal=True, window_size=(20, -1), page=16),
    dict(queries=35, causal=True, window_size=(20, -1), softcap=1.5, lengths=(40, 10, 96)),
    dict(queries=35, window_size=(20, -1), num_splits=2, lengths=(40, 10, 96)),
    dict(queries=35, window_size=(6, 5), lengths=(40, 10, 96)),
    dict(queries=35, causal=True, alibi="each"),
    dict(causal=True, alibi="head", window_size=(CAPACITY, -1)),
    dict(queries=4, alibi="head", window_size=(-1, 0)),
    dict(queries=4, causal=True, alibi="head", window_size=(9, -1)),
    dict(queries=4, new=4, rotary=32, window_size=(CAPACITY, CAPACITY)),
]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_matches_the_documented_rules(device, case):
    check(make(device, **case))


@pytest.mark.parametrize("like", [np.int64, np.uint8, np.array, torch.tensor])
def test_integer_like_values(device, like):
    plain = dict(cache_seqlens=40, softmax_scale=1, causal=True, softcap=2, rotary_interleaved=False, num_splits=2)
    plain["return_softmax_lse"] = True

    def call(**options):
        return flash_attn_with_kvcache(**make(device, queries=4, new=4, rotary=32, lengths=(40, 40)) | options)

    expected = call(**plain, window_size=(5, 3))
    for window in (like([5, 3]), [like(5), like(3)]):
        assert same_bits(call(**{name: like(x) for name, x in plain.items()}, window_size=window), expected)
    assert same_bits(call(**plain | {"causal": 1, "return_softmax_lse": 1}, window_size=(5, 3)), expected)


def test_a_large_mask_is_built_in_parts(device, monkeypatch):
    monkeypatch.setattr(attend, "_MASK_VALUES", 20 * 3 * HEADS * CAPACITY)
    check(make(device, queries=35, alibi="head", window_size=(11, 3)))


def test_the_window_does_not_count_the_querys_own_token(device):
    values = torch.arange(10, dtype=BF16, device=device).view(1, 10, 1, 1).repeat(1, 1, KV_HEADS, D)
    q = values.new_zeros(1, 1, HEADS, D)
    assert flash_attn_with_kvcache(q, values, values, window_size=(3, 0)).eq(7.5).all()
    assert flash_attn_with_kvcache(q, values, values, cache_seqlens=6, window_size=(3, 0)).eq(3.5).all()


@pytest.mark.parametrize(
    "case",
    [
        dict(lengths=(94, 96, 2**31 - 1)),
        dict(lengths=(-(2**31), -2, 94)),
        dict(lengths=(96, -4, 200)),
        dict(lengths=(5, 5, 5), rows=(-1, 5, 4)),
        dict(lengths=(5, 5, 5), leftpad=(0, 200, 2**31 - 1)),
        dict(lengths=(14, 94, 30), page=16),
    ],
    ids=case_name,
)
def test_a_token_with_no_place_is_dropped(device, case):
    inputs = make(device, queries=4, new=4, rotary=32, **case)
    if "page" in case:
        inputs["block_table"][0, 1], inputs["block_table"][2, 2] = -1, 1000
    guards = {name: Guarded(inputs[name].shape, BF16, device) for name in ("k_cache", "v_cache")}
    check(inputs | {name: guard.tensor.copy_(inputs[name]) for name, guard in guards.items()})
    for guard in guards.values():
        guard.assert_intact()


@pytest.mark.parametrize(
    "case", [{}, dict(page=24), dict(rows=(4, 0, 2), leftpad=(1, 0, 2), layout="heads-first")], ids=case_name
)
def test_the_op_is_given_the_caches_themselves(case, monkeypatch):
    inputs, seen = make("cpu", new=1, **case), []
    monkeypatch.setattr(attend, "decode_attention", lambda q, k, v, **_: seen.extend([k, v]) or q)
    flash_attn_with_kvcache(**inputs)
    assert [x.data_ptr() for x in seen] == [inputs["k_cache"].data_ptr(), inputs["v_cache"].data_ptr()]


def test_nothing_joins_the_autograd_graph():
    inputs = make("cpu", queries=20, new=20)
    out = flash_attn_with_kvcache(**inputs | {name: inputs[name].requires_grad_() for name in "qkv"})
    assert not out.requires_grad and not inputs["k_cache"].requires_grad


def test_the_signature_is_flash_attentions():
    parameters = inspect.signature(cutlass_ops.compat.flash_attn_with_kvcache).parameters.values()
    assert " ".join(p.name + ("" if p.default in (None, p.empty) else f"={p.default}") for p in parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal=False window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes "
        "num_splits=0 return_softmax_lse=False"
    )


TABLE, EACH = blank(INT32, 3, 1), blank(INT32, 3)
REFUSED = [
    ("q", TypeError, dict(q=blank(FP32, 3, 1, HEADS, D))),
    ("q", ValueError, dict(q=blank(BF16, 3, 1, HEADS, 60))),
    ("k_cache", ValueError, dict(q=blank(BF16, 3, 1, 3, D))),
    ("k_cache", ValueError, dict(q=blank(BF16, 6, 1, HEADS, D))),
    ("v_cache", TypeError, dict(v_cache=blank(FP16, 5, CAPACITY, KV_HEADS, D))),
    ("v_cache", ValueError, dict(v_cache=blank(BF16, 5, CAPACITY, D, KV_HEADS).mT)),
    ("v_cache", ValueError, dict(v_cache=blank(BF16, 5, 99, KV_HEADS, D)[:, :CAPACITY], cache_batch_idx=EACH)),
    ("k", ValueError, dict(k=blank(BF16, 3, 1, HEADS, D))),
    ("v", ValueError, dict(v=None)),
    ("rotary_cos", ValueError, dict(k=None, v=None)),
    ("rotary_cos", ValueError, dict(rotary_cos=blank(BF16, CAPACITY - 1, 16))),
    ("rotary_sin", ValueError, dict(rotary_sin=None)),
    ("cache_seqlens", ValueError, dict(cache_seqlens=None)),
    ("cache_seqlens", ValueError, dict(cache_seqlens=CAPACITY)),
    ("cache_seqlens", TypeError, dict(cache_seqlens=[1, 2, 3])),
    ("cache_batch_idx", ValueError, dict(cache_batch_idx=EACH, block_table=TABLE)),
    ("cache_leftpad", ValueError, dict(cache_leftpad=TABLE)),
    ("block_table", ValueError, dict(block_table=EACH)),
    ("softmax_scale", ValueError, dict(softmax_scale=math.nan)),
    ("causal", TypeError, dict(causal=None)),
    ("window_size", TypeError, dict(window_size=4)),
    ("window_size", TypeError, dict(window_size=torch.tensor([4.5, 0]))),
    ("softcap", TypeError, dict(softcap="1")),
    ("num_splits", TypeError, dict(num_splits=1.5)),
    ("softcap", ValueError, dict(softcap=-1.0)),
    ("alibi_slopes", ValueError, dict(alibi_slopes=blank(FP32, KV_HEADS))),
    ("num_splits", ValueError, dict(num_splits=257)),
]


@pytest.mark.parametrize(("name", "error", "changes"), REFUSED, ids=[case[0] for case in REFUSED])
def test_a_refused_call_names_its_argument_and_writes_nothing(name, error, changes):
    inputs = make("cpu", new=1, rotary=32, lengths=(0, 0, 0)) | changes
    assert_refused(flash_attn_with_kvcache, inputs, name, error)
    assert inputs["k_cache"].isnan().all()


@pytest.mark.parametrize(
    "case",
    [
        dict(queries=7, new=5, rotary=32, page=16, window_size=(9, 1), alibi="head", softmax_scale=0.3),
        dict(queries=35, rows=(4, 0, 2), leftpad=(3, 0, 5), softcap=1.5, causal=True),
    ],
    ids=case_name,
)
def test_traces_whole_with_dynamic_shapes(case):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True, dynamic=True)
    check(make("cpu", **case), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(make("cpu", **case | {"queries": case["queries"] + 3}), compiled)


def test_inductor_does_not_copy_a_cache_that_is_a_view():
    def step(q, k, v, lengths, layers):
        return flash_attn_with_kvcache(q, layers[1, :, :, 0], layers[1, :, :, 1], k, v, cache_seqlens=lengths)

    inputs, layers = make("cpu", new=1), blank(BF16, 2, 5, CAPACITY, 2, KV_HEADS, D)
    report = cutlass_ops.explain(step, *map(inputs.get, ["q", "k", "v", "cache_seqlens"]), layers, target="sm90")
    shapes = re.findall(r"empty_strided_cuda\(\((.*?)\)", report.code)
    assert max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes) == inputs["q"].numel()


@pytest.mark.gpu
@pytest.mark.parametrize("case", [dict(page=16), dict(rows=(4, 0, 2), layout="packed")], ids=case_name)
def test_compiled(cuda, case):
    torch.compiler.reset()
    inputs = make(cuda, queries=4, new=4, rotary=32, causal=True, **case)
    check(inputs, torch.compile(flash_attn_with_kvcache, fullgraph=True))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [dict(page=16), dict(rows=(4, 0, 2), leftpad=(3, 0, 5))], ids=case_name)
def test_a_cuda_graph_follows_new_lengths(cuda, case):
    def inputs(seed):
        return make(cuda, queries=4, new=4, rotary=32, causal=True, lengths=(9 + 30 * seed, 7, 50), seed=seed, **case)

    assert_replays_follow(flash_attn_with_kvcache, inputs)
