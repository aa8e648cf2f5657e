"""`cutlass-ops tune`: what wins, what is kept, and what later calls then launch."""

import itertools
import json
import re
import textwrap

import pytest
import torch

import cutlass_ops
from cutlass_ops import tuning
from cutlass_ops.kernels.runtime import dispatch, tuning_file
from cutlass_ops.kernels.runtime.target import Target, named_target
from cutlass_ops.ops.operator import OPERATORS, Operator
from cutlass_ops.tuning import shapes

MM = "mm m=16 n=64 k=1024"
DECODE = "decode_attention batch=2 heads=4 kv_heads=2 length=512 head_size=64"
PROBLEMS = [
    MM,
    "mm m=200 n=128 k=256 dtype=float16 row_major_b=true column_major_a=true epilogue=true",
    "scaled_mm m=16 n=64 k=2048",
    "scaled_mm m=130 n=256 k=256 blockwise=true",
    "scaled_mm m=32 n=64 k=2048 dtype=int8",
    "dual_mm m=8 n=64 k=1024 dtype=e4m3 fast_accum=true",
    "merged_mm m=8 ns=64+32 k=1024",
    "mixed_mm m=8 n=64 k=1024 group=64",
    "mixed_mm m=8 n=64 k=1024 bits=8",
    "grouped_mm m=64 n=64 k=128 groups=4",
    f"{DECODE} masked=true saves_copy=true",
    f"{DECODE} seqlens=true queries=2",
]


def launched_by(card, words):
    op, *sizes = words.split()
    (problem,) = shapes.parse(op, sizes)
    card.launched.clear()
    OPERATORS[op].run_into(**problem.call(torch.device("cpu")).operands()[0])
    return card.launched[0]


def without_stages(name):
    """They are refitted to the variant."""
    return re.sub(r"(sm\d+_gemm_\d+x\d+)x\d+", r"\1", name)


@pytest.fixture
def names(card, tune):
    """Of the configs for MM, with the default first. No result is left."""
    tune(MM)
    tuning_file.path_of(card.target).unlink()
    tuning.reload()
    names = card.timings[0]
    card.timings.clear()
    return names


@pytest.mark.parametrize(
    "arch, family, words",
    [
        *(("sm90", "cute", words) for words in PROBLEMS),
        *(("sm100", "cute", words) for words in PROBLEMS if words.startswith((MM, "grouped", DECODE + " seq"))),
        *(("sm89", "triton", words) for words in PROBLEMS[::2] + PROBLEMS[5:10:2]),
    ],
)
def test_the_fastest_config_is_launched_from_then_on(card, tune, monkeypatch, arch, family, words):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    card.target = named_target(arch)
    before = launched_by(card, words)
    assert tune(words).exit_code == 0
    assert launched_by(card, words) == before
    assert tune(words).output.startswith("0 new results")
    best = next(name for name in reversed(card.timings[0]) if without_stages(name) != without_stages(before))
    card.times[best] = 5

    result = tune(f"{words} --again")

    assert result.exit_code == 0 and f"{best} at 5.0 µs, in place of" in result.output
    assert [entry["choice"] for entry in card.stored("configs")] == [best]
    for _ in ("this process", "the next"):
        assert without_stages(launched_by(card, words)) == without_stages(best) != without_stages(before)
        tuning.reload()


@pytest.mark.parametrize("words", [words for words in PROBLEMS if "group=" not in words and "seqlens" not in words])
def test_stock_computes_the_same_and_is_timed(card, tune, monkeypatch, words):
    if "blockwise" in words:
        monkeypatch.setattr(torch, "_scaled_mm", blockwise_scaled_mm)
    card.times["stock"] = 4

    assert "ours 10.0 µs, stock 4.0 µs; compiled graphs take stock" in tune(words).output
    assert [entry["choice"] for entry in card.stored("routes")] == ["stock"]


def blockwise_scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
    scale_a, scale_b = scale_a.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


def test_where_there_is_no_stock_it_says_so(card, tune):
    result = tune("mixed_mm m=8 n=64 k=256")

    assert result.exit_code == 0 and "stock is not timed: PyTorch has no such op" in result.output
    assert card.stored("routes")[0]["choice"] is None


def raises(out, compute):
    raise RuntimeError("too much shared memory")


def drifts(out, compute, turns=itertools.count()):  # noqa: B008
    compute()
    out.view(torch.int16)[0, 0] ^= next(turns) % 2


@pytest.mark.parametrize(
    "fault, message",
    [
        (raises, "too much shared memory"),
        (lambda out, compute: (compute(), out[-1, -1].add_(1)), "1 of 1024 values differ"),
        (lambda out, compute: None, "1024 of 1024 values differ"),
        (drifts, "the same call gave two different results"),
    ],
    ids=["raises", "is wrong", "writes nothing", "drifts"],
)
def test_a_faulty_candidate_never_wins(card, tune, names, caplog, fault, message):
    _, faulty, second, *_ = names
    card.times |= {faulty: 1, second: 5}
    card.faults[faulty] = fault

    assert tune(MM).exit_code == 1
    assert f"{faulty} is left out: {message}" in caplog.text
    assert launched_by(card, MM) == second


def test_nothing_is_kept_if_the_default_is_wrong(card, tune, names):
    card.faults[names[0]] = raises

    assert tune(MM).exit_code == 1
    assert card.stored("configs") == card.stored("routes") == []


@pytest.mark.parametrize("times", [[9.8], [5, 10]], ids=["narrow", "lucky"])
def test_the_default_stays_without_a_clear_win(card, tune, names, times):
    card.times |= {names[1]: list(times), "stock": list(times * 2)}

    assert f"{names[0]} stays" in tune(MM).output
    assert launched_by(card, MM) == names[0]
    assert card.stored("routes")[0]["choice"] is None


def test_a_result_is_for_its_own_shape_and_card(card, tune, names):
    card.times[names[-1]] = 5
    tune(MM)

    assert launched_by(card, MM) == names[-1]
    assert launched_by(card, MM.replace("n=64", "n=72")) == names[0]
    card.target = Target("sm90", 132, "NVIDIA H200")
    tuning.reload()
    assert launched_by(card, MM) == names[0]


def test_the_callers_own_splits_overrule_a_result(card, tune):
    card.times["split4"] = 5
    tune(DECODE)
    q, k = torch.ones(2, 4, 1, 64).bfloat16(), torch.ones(2, 2, 512, 64).bfloat16()
    card.launched.clear()

    for splits in (None, 2):
        cutlass_ops.decode_attention(q, k, k, num_splits=splits)

    assert card.launched == ["split4", "split2"]


def test_each_combination_is_timed_once(card, tune):
    assert "8 new results, in" in tune("mm m=1,16 n=64,128 k=128").output
    card.timings.clear()
    tuning.reload()

    assert "0 new results, and 8 that were there before" in tune("mm m=1,16 n=64,128 k=128").output
    assert not card.timings


@pytest.mark.parametrize("name", ["sm90_gemm_of_long_ago", "sm90_gemm_128x256x4"], ids=["is gone", "does not fit"])
def test_a_stale_config_is_passed_over_and_tuned_again(card, tune, names, caplog, name):
    tune(MM)
    path = tuning_file.path_of(card.target)
    document = json.loads(path.read_text())
    document["configs"][0]["choice"] = name
    path.write_text(json.dumps(document))
    tuning.reload()

    assert launched_by(card, MM) == names[0]
    assert str(path) in caplog.text and f"the config {name} no longer exists" in caplog.text
    assert "1 new results" in tune(MM).output
    assert card.stored("configs")[0]["choice"] is None


def test_a_plan_does_not_keep_the_old_config(card, tune, names, monkeypatch):
    monkeypatch.setattr(Operator, "_keep", card.keep_plan)
    a, b = torch.ones(16, 1024).bfloat16(), torch.ones(64, 1024).bfloat16().T

    def planned():
        cutlass_ops.mm(a, b)
        card.launched.clear()
        with monkeypatch.context() as patch:
            patch.delattr(dispatch, "new_plan")
            cutlass_ops.mm(a, b)
        return card.launched

    assert planned() == [names[0]]
    card.times[names[-1]] = 5
    tune(MM)
    assert planned() == [names[-1]]


def test_a_scripts_calls_are_tuned_on_other_tensors(card, tune, tmp_path):
    script = """
        import sys, torch, cutlass_ops
        x, w = torch.ones(int(sys.argv[2]), 1024).bfloat16(), torch.ones(64, 1024).bfloat16()
        for _ in range(3):
            y = cutlass_ops.mm(x, w.T, bias=w[:, 0], activation="relu")
        cutlass_ops.mm(x[:1], w.T)
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(script))

    result = tune(f"--most 1 {tmp_path}/model.py --rows 5")

    assert result.exit_code == 0 and "1 rarer kinds of call are not tuned" in result.output
    assert [entry["call"] for entry in card.stored("configs")] == [
        "mm a=bfloat16[5, 1024] b=bfloat16[1024, 64] bias relu"
    ]


@pytest.mark.parametrize("script, message", [("pass", "Nothing was tuned"), ("1 / 0", "raised ZeroDivisionError")])
def test_a_script_that_gives_nothing_fails(card, tune, tmp_path, script, message):
    (tmp_path / "model.py").write_text(script)

    result = tune(f"{tmp_path}/model.py")

    assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    "words, message",
    [
        ("matmul m=1", "matmul is neither a Python script nor an op that can be tuned: scaled_mm, mm"),
        ("rms_norm m=1", "rms_norm is neither"),
        ("missing.py", "missing.py does not exist"),
        ("mm m=1 n=8", "mm needs k"),
        (f"{MM} rows=1", "'rows=1' was given; each word must be NAME=VALUE, once for any of m, n, k"),
        (f"{MM} m=2", "'m=2' was given"),
        ("mm m=0 n=8 k=8", "m is '0'; it must be a number from 1 to"),
        ("mm m=1, n=8 k=8", "m is ''"),
        ("mm m=1 n=4k k=8", "n is '4k'"),
        ("mm m=1 n=4,096 k=8", "n is '4,096', in which a comma may separate thousands"),
        ("mm m=1 n=4,096, k=8", "n is '4,096,'"),
        ("mm m=1 n=8 k=14,336", "end the list with a comma: 'k=14,336,'"),
        ("mm m=1 n=6,144,28,672 k=8", "n is '6,144,28,672'"),
        ("mm m=1 n=1024,4,096 k=8", "n is '1024,4,096'"),
        ("mm m=1 n=4.096 k=8", "n is '4.096'"),
        ("merged_mm m=1 ns=6,144+512 k=8", "ns is '6,144+512'"),
        (f"{MM} dtype=fp64", "dtype is 'fp64'; it must be one of bf16"),
        (f"{MM} dtype=e4m3", "cannot run: a has dtype torch.float8_e4m3fn"),
        (f"{MM} epilogue=yes", "epilogue is 'yes'; it must be one of true, false"),
        ("mixed_mm m=1 n=64 k=256 bits=3", "bits is 3"),
        ("mixed_mm m=1 n=64 k=256 group=100", "group is 100"),
        ("scaled_mm m=1 n=64 k=256 dtype=bf16", "cannot run: a has dtype torch.bfloat16"),
        (f"{DECODE} queries=17", "Q at most 16"),
        (f"{MM} --most 0", "most"),
    ],
)
def test_bad_arguments_are_named(card, tune, words, message):
    result = tune(words)

    assert result.exit_code == 2 and message in result.output
    assert not tuning_file.folder().exists()


@pytest.mark.parametrize("texts", ["1,16,200", "64,128", "100,200,", "384,1024"])
def test_a_list_that_is_no_number_with_separators_is_read(texts):
    problems = shapes.parse("mm", [f"m={texts}", "n=8", "k=8"])

    assert [dict(problem.sizes)["m"] for problem in problems] == [int(x) for x in texts.split(",") if x]


def test_it_needs_a_gpu(tune, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    result = tune(MM)

    assert result.exit_code == 2 and "needs an NVIDIA GPU" in result.output


def test_it_needs_a_kernel(card, tune, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "reference")

    result = tune(MM)

    assert result.exit_code == 2 and "CUTLASS_OPS_KERNELS is reference" in result.output
