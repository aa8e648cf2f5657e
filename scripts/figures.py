"""Rewrites the docs' tables from docs/benchmark.json. Each stands between `<!-- its name -->` and `<!-- end -->`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "docs/benchmark.json", (ROOT / "README.md", ROOT / "docs/performance.md")
SUITES: dict[str, Any] = json.loads(RESULTS.read_text())["suites"]
MODELS = {
    "llama_8b_fp8": "Llama-3-8B, FP8",
    "llama_8b": "Llama-3-8B",
    "llama_1b": "Llama-3.2-1B",
    "plain_decoder_1b": "a hand-written Llama-3.2-1B",
    "qwen3_4b": "Qwen3-4B",
    "gemma3_4b": "Gemma-3-4B, 12 layers",
    "qwen3_30b_a3b": "Qwen3-30B-A3B, 8 layers",
    "gpt_oss_20b": "gpt-oss-20b in bf16, 6 layers",
    "moonlight_16b": "Moonlight-16B, 6 layers",
    "qwen3_5_9b": "Qwen3.5-9B, 8 layers",
    "llama_8b_int4": "Llama-3-8B, int4",
    "gpt_oss_20b_mxfp4": "gpt-oss-20b, MXFP4",
}
_OF_MODELS, _OVER_STOCK = ("step", "chat", "checkpoints"), ("generate", "model", "prefill", "host")
Rows = Iterable[Sequence[str]]


def models(suite: str) -> Iterator[tuple[str, dict[str, Any], dict[str, float]]]:
    """Yields each model's title, its case, and our figures."""
    for name, title in MODELS.items():
        for case in SUITES[suite]["cases"]:
            if case["parameters"].get("model") == name:
                yield title, case, {key: columns["ours"] for key, columns in case["figures"].items()}


def headline() -> Rows:
    yield "ms a token", "ours", "its floor", "stock, compiled", "first call, cold and warm"
    for title, case, x in models("chat"):
        if stock := case["microseconds"].get("stock_compiled"):
            start = f"{x['cold_start_s']:.0f} s, {x['warm_start_s']:.0f} s" if "cold_start_s" in x else ""
            yield title, f"**{x['token_us'] / 1e3:.2f}**", f"{x['floor_us'] / 1e3:.2f}", f"{stock / 1e3:.2f}", start


def step() -> Rows:
    yield "model", "µs", "floor", "over it", "goal", "launches a layer"
    goals = {target["label"]: target["at_most"] for target in SUITES["step"]["targets"]}
    for title, case, x in models("step"):
        title += "".join(f", {key} {value}" for key, value in re.findall(r"(batch|cached)=(\d+)", case["name"]))
        goal = goals.get(f"{case['name']}: % of the floor")
        times = f"{case['microseconds']['ours']:.0f}", f"{x['floor_us']:.0f}", f"{x['percent_of_floor'] / 100:.2f}"
        yield title, *times, f"{goal / 100:.2f}" if goal else "", f"{x['launches_a_layer']:.0f}"


def chat() -> Rows:
    names = "token µs", "over the floor", "over the GPU's", "sampling µs", "first token ms, after 2048 and 64"
    yield "model", *names, "worst stall s", "peak memory over stock's"
    for title, case, x in models("chat"):
        ratios = (f"{x[name] / 100:.2f}" for name in ("percent_of_floor", "percent_of_GPU"))
        first = f"{x['first_token_2048_ms']:.1f}, {x['first_token_64_ms']:.1f}"
        rest = f"{x['worst_stall_ms'] / 1e3:.2f}", f"{x['peak_MiB'] / case['figures']['peak_MiB']['stock']:.2f}"
        yield title, f"{x['token_us']:.0f}", *ratios, f"{x['sampling_adds_us']:.0f}", first, *rest


def checkpoints() -> Rows:
    yield "model", "token µs", "over the floor", "first token ms", "peak GB", "loading peak, over the files"
    for title, case, x in models("checkpoints"):
        times = f"{case['microseconds']['ours']:.0f}", f"{x['percent_of_floor'] / 100:.2f}"
        memory = f"{x['peak_GB']:.1f}", f"{x['loading_peak_percent'] / 100:.2f}"
        yield title, *times, f"{x['first_token_2048_ms']:.0f}", *memory


def kernels() -> Rows:
    yield "suite", "cases", "ratio", "goal", "of floor"
    yield from _goals(name for name in SUITES if name not in _OVER_STOCK)


def over_stock() -> Rows:
    yield "suite", "cases", "ratio", "goal"
    yield from (row[:-1] for row in _goals(_OVER_STOCK))


def _goals(suites: Iterable[str]) -> Rows:
    for name in suites:
        targets = [x for x in SUITES[name]["targets"] if x["goal"] and x["value"]]
        targets = [x for x in targets if name not in _OF_MODELS or x["share_of_floor"]]
        for x in targets:
            value = f"**{x['value']:.3f}**" if x["met"] is False else f"{x['value']:.3f}"
            share = f"{x['share_of_floor']:.0%}" if x["share_of_floor"] else ""
            yield f"`{name}`" if x is targets[0] else "", x["label"], value, f"{x['goal']:.2f}", share


TABLES = {table.__name__: table for table in (headline, step, chat, checkpoints, kernels, over_stock)}


def filled(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        head, *rows = TABLES[match[1]]()
        lines = [f"|{'|'.join(row)}|" for row in (head, ["---"] * len(head), *rows)]
        return "\n".join([f"<!-- {match[1]} -->", "", *lines, "", "<!-- end -->"])

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text()))
