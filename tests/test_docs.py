"""The manual: its code runs, its signatures and commands are the real ones, and its links resolve."""

import contextlib
import inspect
import re
import runpy
import shlex

import pytest
import torch
import transformers
import typer

import cutlass_ops
from cutlass_ops import cli, settings
from cutlass_ops.bench import saved
from cutlass_ops.bench.suites import SUITES
from tests.helpers import kernels_launched
from tests.hf import packed_checkpoints
from tests.hf.test_batching import settings as small_cache
from tests.lowering.helpers import without_codegen
from tests.manual import MANUAL, PAGES, ROOT, blocks, read, snippet
from tests.test_examples import save_random_model


def is_signature(block):
    return bool(re.match(r"\w+\(", block))


def numbered(wanted):
    found = {f"{page}-{place}": block for page in PAGES for place, block in enumerate(blocks(page))}
    return {name: block for name, block in found.items() if wanted(block)}


SIGNATURES = numbered(is_signature)
SELF_CHECKING = numbered(lambda block: "\nassert " in block)
# Those that need a model or another setting of their own, by page and by a word in them.
STAGED = {
    "optimize": ("README.md", "optimize"),
    "backend": ("README.md", "torch.compile"),
    "backend with a mode": ("docs/compile.md", "torch.compile"),
    "summary": ("docs/transformers.md", "summary"),
    "record": ("docs/inspection.md", "record"),
    "checkpoint": ("docs/checkpoints.md", "from_pretrained"),
    "batching": ("docs/serving.md", "generate_batch"),
    "timing": ("docs/benchmark.md", "time_interleaved"),
    "sharding": ("docs/deploy.md", "distribute_tensor"),  # runs on each rank of tests/deploy/test_sharding.py
}


def run(code, **names):
    names |= {"torch": torch, "cutlass_ops": cutlass_ops}
    exec(code, names)
    return names


def staged(name):
    return snippet(*STAGED[name])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def routed(device, monkeypatch):
    """A CPU takes the GPU's path, but runs the rewritten graphs op by op, for speed."""
    if device == "cpu":
        monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    with without_codegen() if device == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def untraced(monkeypatch):
    """`generate()` runs the model's own passes, where the compiled ones are not the point."""
    monkeypatch.setattr("cutlass_ops.hf.generation.engine.Engine.why_never", lambda _: "this is a test")


@pytest.fixture
def given(folder, device, routed):
    """The names that the guides assume."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {"model": model, "tokenizer": tokenizer, "prompt": tokenizer("w1 w2 w3", return_tensors="pt").to(device)}


def assert_greedy(names):
    """Each token must be the eager model's choice, or tie with it to within bf16."""
    model, tokens, start = names["model"], names["tokens"], names["prompt"]["input_ids"].shape[1]
    with torch.no_grad():
        logits = model(tokens).logits[0, start - 1 : -1].float()
    chosen = logits.gather(1, tokens[0, start:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() <= 2**-5 * logits.abs().max()


def test_every_snippet_has_a_test():
    tested = {*SIGNATURES.values(), *SELF_CHECKING.values(), *map(staged, STAGED)}
    assert numbered(lambda block: block not in tested) == {}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_the_real_one(name):
    def described(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for shown in re.split(r"\n(?=\w)", SIGNATURES[name].strip()):
        called = shown.split("(")[0]
        real = getattr(cutlass_ops, called, None) or getattr(cutlass_ops.compat, called)
        assert described(run(f"def {shown}: pass")[called]) == described(real)


@pytest.mark.parametrize("name", SELF_CHECKING)
def test_a_snippet_passes_its_own_assertions(name, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(SELF_CHECKING[name], device=device)
    assert "out" not in names or names["out"].isfinite().all()


def test_the_readmes_optimize(device, folder, routed, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("cutlass_ops.lowering.capturable.backend", lambda module, _: module)  # for speed
    code = re.sub(r'(?m)^name = ".*"$', f"name = {str(folder)!r}", staged("optimize")).replace('"cuda"', repr(device))
    names = run(code)
    assert not cutlass_ops.optimize(names["model"]).off
    assert_greedy(names)
    if device == "cuda":
        launched = kernels_launched(lambda: exec(code[code.index("tokens = ") :], names))
        assert any("cutlass_ops" in kernel for kernel in launched), set(launched)


@pytest.mark.parametrize("name", ["backend", "backend with a mode"])
def test_the_backend(name, device, routed, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    torch.compiler.reset()
    x, weight = torch.ones(2, 16, 256, dtype=torch.bfloat16, device=device)
    with cutlass_ops.record() as report:
        out = run(staged(name), step=lambda x, weight: x @ weight.T)["step"](x, weight)
    assert [call.op for call in report.rewrites] == ["mm"] and (out == 256).all()


def test_record_and_the_summary(given):
    report = run(staged("record"), **given)["report"]
    assert any("decode_attention" in call.op for call in report.rewrites)
    names = run(staged("summary").replace("=128", "=8"), **given)
    assert names["summary"].on and not names["summary"].off
    assert_greedy(names)


def test_a_checkpoint(given, untraced, device, tmp_path):
    packed_checkpoints.awq(tmp_path)
    arguments = repr(str(tmp_path)) + (', device_map="cpu"' if device == "cpu" else "")
    names = run(re.sub(r'"\S+-AWQ"', arguments, staged("checkpoint")), prompt=given["prompt"])
    assert cutlass_ops.hf.prepare(names["model"]).changed
    assert_greedy(names)


def test_batching(given, untraced):
    """By default, transformers' cache would take nearly all of the device's memory."""
    code = staged("batching").replace("=128", "=4, continuous_batching_config=config")
    results = run(code, **given, prompts=["w1 w2", "w3"], config=small_cache())["results"]
    assert [(result.error, len(result.generated_tokens)) for result in results.values()] == [(None, 4)] * 2


@pytest.mark.gpu
def test_timing(cuda):
    microseconds = run(staged("timing"))["microseconds"]
    assert microseconds.keys() == {"ours", "torch"} and min(microseconds.values()) > 0


def test_the_figures_are_those_of_the_saved_run():
    figures = runpy.run_path(str(ROOT / "scripts/figures.py"))
    for page in figures["PAGES"]:
        assert "<!-- end -->" in page.read_text() and figures["filled"](page.read_text()) == page.read_text()
    run = saved.read([figures["RESULTS"]], list(SUITES.values()))
    assert not run.unknown and not any(result.failure for result in run.results.values())


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh|bash") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cutlass-ops ")]
    assert commands
    for name, *arguments in commands:
        parsed = typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params
        assert all(suite in SUITES or suite.startswith("hf:") for suite in parsed.get("suites") or ())
    paths = [path for line in lines for path in re.findall(r"\b(?:scripts|examples|tests)/[\w./-]+", line)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_public_names_settings_and_suites_are_documented():
    variables = re.findall(r"CUTLASS_OPS_\w+", inspect.getsource(settings))
    names = {*cutlass_ops.__all__, *cutlass_ops.compat.__all__, *variables, *settings.SWITCHES, *SUITES}
    names |= {name for name in cutlass_ops.hf.__all__ if name.islower()}
    assert names - set(re.findall(r"\w+", " ".join(map(read, MANUAL)))) == set()


def resolves(path, anchor):
    if not path.exists() or not anchor:
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()))
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    here, links = ROOT / page, re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page))
    assert [(to, anchor) for to, anchor in links if not resolves(here.parent / to if to else here, anchor)] == []


def test_the_sources_pointers_resolve():
    sources = [
        path for part in ("cutlass_ops", "kernels", "lowering", "examples") for path in ROOT.glob(f"{part}/**/*.py")
    ]
    pointers = {each for path in sources for each in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", path.read_text())}
    assert pointers and [(to, anchor) for to, anchor in pointers if not resolves(ROOT / to, anchor)] == []
