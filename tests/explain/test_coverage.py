"""Every matmul and attention is accounted for, with its bytes and arithmetic; and what the report makes of that."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_ops
from cutlass_ops.lowering.inspection.advice import ADVICE
from cutlass_ops.lowering.inspection.work import kind_of
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.report import Break, Report, Routed, Skipped
from cutlass_ops.report.words import abbreviated, amount, duration, percent
from tests.lowering.helpers import BF16, half, run_pass

M, K, N, G = 8, 64, 32, 4
FLOPS = 2 * M * K * N


def calls_of(report):
    return [call for call in (*report.rewrites, *report.skipped) if call.flops]


def operands(*batch, dtype=torch.float32):
    return torch.ones(*batch, M, K, dtype=dtype), torch.ones(*batch, K, N, dtype=dtype)


def int4_matmul(a, packed, table):
    return torch.ops.aten._weight_int4pack_mm_for_cpu(a, packed, 32, table)


def grouped(a, b, offs):
    return torch._grouped_mm(a, b, offs=offs)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


MATMULS = {
    "float32": (torch.mm, operands(), FLOPS, "float32, not bf16"),
    "float64 with a bias": (torch.addmm, (torch.ones(M, N).double(), *operands(dtype=torch.float64)), FLOPS, "float64"),
    "integers": (torch.mm, operands(dtype=torch.int64), FLOPS, "no rewrite takes aten.mm"),
    "bmm": (torch.bmm, operands(G, dtype=BF16), G * FLOPS, "a batched matmul"),
    "baddbmm": (torch.baddbmm, (half(G, M, N), *operands(G, dtype=BF16)), G * FLOPS, "a batched matmul"),
    "einsum": (lambda a, b: torch.einsum("gmk,gkn->mng", a, b), operands(G, dtype=BF16), G * FLOPS, "batched"),
    "matrix by vector": (torch.mv, (half(M, K), half(K)), 2 * M * K, "a product and a sum"),
    "dot": (torch.dot, (half(K), half(K)), 2 * K, "a product and a sum"),
    "int4": (int4_matmul, (half(M, K), torch.ones(N, K // 2, dtype=torch.uint8), half(2, N, 2)), FLOPS, "packed"),
    "groups of rows": (grouped, (half(M, K), half(G, K, N), offsets(2, 4, 6, 8)), FLOPS, None),
    "groups of columns": (grouped, (half(G, M, K), half(N, K).T, offsets(8, 16, 24, 32)), FLOPS, None),
    "gated": (lambda a, b, c: F.silu(a @ b) * (a @ c), (half(M, K), half(K, N), half(K, N)), 2 * FLOPS, None),
    "merged": (lambda a, b, c: (a @ b).sin() + (a @ c).cos(), (half(M, K), half(K, N), half(K, N)), 2 * FLOPS, None),
    "a list by hand": (cutlass_ops.grouped_mm, ([half(M, K)] * 2, [half(K, N), half(K, 2 * N)]), 3 * FLOPS, None),
    "packed by hand": (
        cutlass_ops.mixed_mm,
        (half(M, K), cutlass_ops.pack_weight(torch.ones(K, N, dtype=torch.int8), half(1, N))),
        FLOPS,
        None,
    ),
}


@pytest.mark.parametrize("name", MATMULS)
def test_a_matmul_in_any_form_is_counted_once(name):
    fn, args, flops, reason = MATMULS[name]

    _, report = run_pass(lambda *args: fn(*args), *args)

    (call,) = calls_of(report)
    assert call.flops == flops and call.bytes > 0
    assert report.coverage == ((0, 0) if reason else (1, 1))
    assert reason is None or (reason in call.reason and call.advice)


def test_an_outer_product_is_no_matmul():
    _, report = run_pass(lambda a, b: a @ b, torch.ones(2, 64, 1), torch.ones(2, 1, 8))

    assert not report.skipped and "found no matmul" in str(report)


def spelled(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def by_math(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize("fn", [F.scaled_dot_product_attention, spelled, by_math])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_attention_in_any_form_is_counted_once(fn, dtype):
    q, k, v = (half(2, 3, length, 16, dtype=dtype) for length in (4, 256, 256))

    _, report = run_pass(lambda *args: fn(*args), q, k, v)

    (call,) = (*report.rewrites, *report.skipped)
    assert call.flops == 4 * q.numel() * 256
    assert call.bytes == pytest.approx(2 * q.nbytes + k.nbytes + v.nbytes, rel=0.02)


def test_coverage_is_the_share_of_bytes_and_of_arithmetic():
    (a, b), (c, d) = operands(dtype=BF16), operands(3)

    _, report = run_pass(lambda a, b, c, d: (a @ b, c @ d), a, b, c, d)

    assert report.coverage.bytes == pytest.approx(1 / 7) and report.coverage.flops == pytest.approx(1 / 4)
    assert report.rewrites[0].bytes == 2 * (M * K + K * N + M * N) and report.floor_us is None
    (left,) = report.largest_left
    assert (left.op, left.bytes, left.flops) == ("aten.bmm", pytest.approx(6 / 7), 0.75) and "bfloat16" in left.advice
    assert str(report).startswith("cutlass_ops takes 14.3% of the bytes and 25% of the arithmetic")


def test_only_the_bytes_that_must_be_read_count(monkeypatch):
    def widened(a, words, scales):
        q = torch.stack([(words >> 4 * i) & 15 for i in range(8)], -1).flatten(1)
        return a @ (q.to(BF16) * scales).T

    def paged(q, pages, table, lengths):
        return cutlass_ops.decode_attention(q, pages, pages + 1, seqlens=lengths, page_table=table)

    def moved(fn, *args):
        return sum(call.bytes for call in calls_of(run_pass(fn, *args)[1]))

    words, experts, pages = torch.ones(512, 64, dtype=torch.int32), half(16, 256, 256), half(64, 1, 128, 64)
    table = torch.zeros(2, 4, dtype=torch.int32)
    assert moved(widened, half(1, 512), words, half(512, 1)) == pytest.approx(words.nbytes, rel=0.05)
    assert moved(grouped, half(2, 256), experts, offsets(*[2] * 16)) == pytest.approx(experts.nbytes / 8, rel=0.05)
    assert moved(paged, half(2, 1, 1, 64), pages, table, offsets(1, 1)) == pytest.approx(pages.nbytes / 4, rel=0.05)
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "never")
    with config.patch(pattern_matcher=False):
        gathered = moved(lambda x, w, ids: x @ w[ids], half(2, 1, 256), experts, torch.tensor([0, 1]))
    assert gathered == pytest.approx(experts.nbytes / 8, rel=0.05)


def test_every_op_that_multiplies_is_known_by_its_arguments():
    graph = torch.fx.Graph()
    for op, lowering in LOWERINGS.items():
        expected = "attention" if "attention" in lowering.name else "a matmul" if "mm" in lowering.name else None
        assert kind_of(graph.call_function(op)) == expected, lowering.name


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4096, 4096, bias=False, dtype=BF16) for _ in range(3))

    def forward(self, x, k):
        for layer in self.layers:
            x = layer(x)
        return cutlass_ops.decode_attention(x.view(-1, 32, 1, 128)[:1], k, k, num_splits=128)


@pytest.mark.parametrize(("rows", "us"), [(1, 2 * 4096**2 / 3.1e6), (8192, 2 * 8192 * 4096**2 / 989e6)])
def test_floor_and_launches(default_route, rows, us):
    with torch.device("meta"), torch.no_grad():
        model, x, k = Layers(), half(rows, 4096), half(1, 32, 8192, 128)
    with torch.no_grad():
        report = cutlass_ops.explain(model, x, k, target="sm90")

    assert report.floor_us == pytest.approx(3 * us + k.nbytes / 3.1e6, rel=0.01) and report.card == "NVIDIA H100"
    assert (report.layer_launches, report.launches) == ([1, 1, 1], 5)  # A second kernel combines so many splits.
    assert "launches: 1 a layer, 5 in all" in str(report)


def test_graph_breaks_have_their_lines_and_causes():
    def in_a_loop(x):
        for _ in range(2):
            x = x.t() if x.sum() > 0 else x
        return x

    def step(x, w):
        y = x @ w
        print(end="")
        return in_a_loop(y)

    report = cutlass_ops.explain(step, *operands(dtype=BF16))

    printing, branch = report.breaks
    assert printing.source == f"{__file__}:{step.__code__.co_firstlineno + 2}" and "print" in printing.cause
    assert branch.source == f"{__file__}:{in_a_loop.__code__.co_firstlineno + 2}" and "Data-dependent" in branch.cause
    assert (printing.skips_function, branch.skips_function) == (False, True) and printing.advice
    assert "with 2 graph breaks" in str(report) and "the whole function" in str(report)


def test_no_line_is_wider_than_120_columns():
    long, sentence = "x" * 150, "word " * 80
    shapes = {"a": (1000,) * 30, "b": ("s0",)}
    for op, source in ("mm", "a.py:1"), (long, f"{long}.py:1"):
        routed = Routed(op, None, shapes, (sentence,), long, source, long, bytes=1)
        skipped = Skipped(op, shapes, sentence, source, long, sentence, bytes=2)
        breaks = [Break(source, sentence, long, False)]
        report = Report([routed], [skipped], [skipped], graphs=1, breaks=breaks, subject=sentence, notes=[sentence])
        for text in (str(report), report.to_text(), str(Report())):
            assert max(map(len, text.splitlines())) <= 120
        assert report.to_text().count("word") == 8 * 80


def test_the_largest_come_first_and_layers_that_share_code_all_count():
    small = Skipped("aten.mm", {}, "small", "a.py:1", "head", bytes=3, flops=1)
    layers = replace(small, reason="in layers", module="layers.{0-2}.up", bytes=2, repeats=3)
    report = Report(skipped=[small, layers, replace(layers, module="layers.3.up", repeats=1)], graphs=2)

    assert [(x.reason, x.calls, x.modules) for x in report.largest_left] == [
        ("in layers", 4, "layers.{0-3}.up"),
        ("small", 1, "head"),
    ]
    assert report.largest_left[0].bytes == 8 / 11 and "0 routed, 5 left to stock" in str(report)
    assert Report().coverage == (0, 0)


def test_numbers_are_not_rounded_to_all_or_nothing():
    assert [percent(x) for x in (0, 1e-6, 0.5, 0.9124, 0.99999, 1)] == ["0%", "<0.1%", "50%", "91.2%", ">99.9%", "100%"]
    assert [amount(x, "B") for x in (12, 999.7e6, 8.314e9)] == ["12 B", "1 GB", "8.31 GB"]
    assert [duration(x) for x in (6.351, 2680, 1.5e6)] == ["6.35 µs", "2.68 ms", "1.5 s"]
    assert abbreviated(["h.{0,2}.up", "h.1.up", "h.7.up"]) == "h.{0-2,7}.up"


def test_each_advice_is_for_words_that_a_reason_has():
    root = Path(__file__).parents[2]
    files = [path for folder in ("lowering", "kernels") for path in (root / folder).rglob("*.py")]
    source = "".join(path.read_text() for path in files if path.name != "advice.py")
    source = source.replace("{dtype}", "torch.float32").replace("{kind}", "")

    assert [words for words in ADVICE if not re.search(words, source)] == []
