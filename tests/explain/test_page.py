"""The HTML page, in a real browser, and the layout of its drawings."""

import dataclasses
import importlib.util
import json
import os
import shutil
import sys
from itertools import combinations

import pytest
import torch

import cutlass_ops
from cutlass_ops.report import Drawing, GraphNode, Report
from cutlass_ops.report.layout import COLUMNS, lay_out
from cutlass_ops.report.words import duration, percent
from tests.lowering.helpers import half, run_pass

MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;"
MODEL = f"""\
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({{{MARKUP!r}: torch.nn.Linear(64, 64, dtype=torch.bfloat16)}})

    def forward(self, x, q):
        y = F.silu(self.parts[{MARKUP!r}](x))
        return y, F.scaled_dot_product_attention(q, q, q)
"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright to drive a browser")
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs a browser: chromium on PATH, or its path in CHROMIUM")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def open_page(browser, tmp_path):
    """Afterwards, the page must have asked for nothing, and shown no error and no dialog."""
    context = browser.new_context(viewport={"width": 1500, "height": 950}, offline=True)
    page, events, path = context.new_page(), [], tmp_path / "page.html"
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not events


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "<i>model.py"
    path.write_text(MODEL)
    spec = importlib.util.spec_from_file_location("model", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setitem(sys.modules, "model", module)
        patch.setenv("CUTLASS_OPS_ROUTE", "always")
        return cutlass_ops.explain(module.Model(), half(8, 64), torch.randn(1, 2, 4, 8))


def layers(count):
    """A graph like a model's: each layer has a weight, a residual, and a table that all of them read."""

    def node(name, op, *inputs, mark="", change=None):
        return GraphNode(name, op, inputs, "bf16[8, 64]", "", f"layers.{name}", mark, "", change)

    nodes = [node("x0", "input"), node("table", "input"), *(node(f"w{i}", "input") for i in range(count))]
    for i in range(count):
        nodes += [
            node(f"mm{i}", "cutlass_ops.mm", f"x{i}", f"w{i}", mark="ours", change=i),
            node(f"mul{i}", "aten.mul.Tensor", f"mm{i}", "table"),
            node(f"x{i + 1}", "aten.add.Tensor", f"x{i}", f"mul{i}"),
        ]
    return [*nodes, node("output", "output", f"x{count}")]


def test_both_graphs_are_drawn_with_their_marks(open_page, report):
    page = open_page(report.to_html())

    (drawing,) = report.drawings
    for side, nodes in (("before", drawing.before), ("after", drawing.after)):
        boxes = page.locator(f"#{side} .node")
        assert boxes.evaluate_all("all => all.map(box => box.dataset.name)") == [node.name for node in nodes]
        assert page.locator(f"#{side} .edge").count() == sum(len(node.inputs) for node in nodes)
        assert page.locator(f"#{side} .skipped").count() == 1
    assert page.locator("#after .ours text").first.text_content() == "mm"
    assert {"addmm", "exp"} <= set(page.locator("#before .replaced text").all_text_contents())
    fills = [
        page.locator(f"{box} rect").first.evaluate("box => getComputedStyle(box).fill")
        for box in (".node.ours", ".node.replaced", ".node.skipped", ".node.input")
    ]
    assert len(set(fills)) == 4
    assert page.locator("#code pre").first.text_content() == report.code.removeprefix("\n")


def test_a_click_links_a_kernel_to_what_it_replaced(open_page, report):
    page = open_page(report.to_html())

    page.click("#after .skipped")
    assert report.skipped[0].reason in page.inner_text("#details")
    assert page.locator("#before .replaced.related").count() == 0
    page.click("#after .ours")
    assert "with bias, silu" in page.inner_text("#details")
    assert page.locator("#before .replaced.related").count() == page.locator("#before .replaced").count()
    page.locator("#calls button").last.click()
    assert page.locator("#after .selected.skipped").count() == 1


def test_names_and_source_stay_text(open_page, report):
    page = open_page(dataclasses.replace(report, code=MARKUP).to_html(title=MARKUP))

    page.click("#after .ours")

    assert page.locator("img, b, i").count() == 0
    assert page.title() == page.inner_text("h1") == page.locator("#code pre").first.text_content() == MARKUP
    assert f"parts.{MARKUP}" in page.inner_text("#calls") and "<i>model.py:10" in page.inner_text("#calls")
    assert f"y = F.silu(self.parts[{MARKUP!r}](x))" in page.inner_text("#details")


def test_thousands_of_nodes_can_be_searched_and_scrolled(open_page):
    small, large = layers(1), layers(1500)
    page = open_page(Report(graphs=2, drawings=[Drawing(small, small), Drawing(large, large)]).to_html())

    page.select_option("#graph", index=1)
    page.fill("#search", "layers.mm1234")
    page.press("#search", "Enter")
    page.locator("#graphs").scroll_into_view_if_needed()

    assert page.inner_text("#after figcaption") == "After 6003 nodes"
    assert page.locator(".node").count() < 200
    for side in ("before", "after"):
        box, view = (page.locator(f"#{side} {part}").bounding_box() for part in ("[data-name=mm1234]", ".view"))
        assert view["y"] < box["y"] < view["y"] + view["height"] and box["width"] > 100
    page.click("#next")
    assert page.inner_text("#found") == "1236 of 1500"
    page.locator("#after .view").evaluate("view => view.scrollTo(0, view.scrollHeight)")
    page.wait_for_selector("#after [data-name=output]")


def test_page_and_json_say_what_the_text_says(open_page):
    def step(x, w, wide):
        y = x @ w.t()
        torch._dynamo.graph_break()
        return y.float() @ wide

    report = cutlass_ops.explain(step, half(8, 64), half(32, 64), torch.randn(32, 16), target="sm90")
    page, data, text = open_page(report.to_html()), json.loads(report.to_json()), " ".join(report.to_text().split())

    assert page.locator("header p").all_inner_texts() == report.summary().splitlines()
    cells = [cell for cell in page.locator("#calls td").all_inner_texts() if cell != "-"]
    assert all(cell in text for cell in cells)
    (left,), (graph_break,) = data["largest_left"], data["breaks"]
    assert {left["reason"], left["advice"], percent(left["bytes"]), graph_break["cause"]} <= set(cells)
    for figure in (percent(data["coverage"]["bytes"]), duration(data["floor_us"]), f"{data['launches']} in all"):
        assert figure in page.inner_text("header") and figure in text


def test_empty_report(open_page):
    assert "saw no graph" in open_page(Report().to_html()).inner_text("header")


def test_nodes_lie_below_their_inputs_and_never_overlap():
    def wide(x, weights, counter):
        counter += 1
        return [x @ w.t() * counter for w in weights]

    _, report = run_pass(wide, half(8, 64), [half(32, 64) for _ in range(12)], torch.zeros(()))

    for nodes in (report.drawings[0].before, report.drawings[0].after, layers(20)):
        places = lay_out(nodes)
        assert all(places[name].row < places[node.name].row for node in nodes for name in node.inputs)
        assert all(0 <= place.column <= COLUMNS - 1 for place in places.values())
        assert all(a.row != b.row or abs(a.column - b.column) > 0.99 for a, b in combinations(places.values(), 2))
    assert places["w19"].row == places["mm19"].row - 1
