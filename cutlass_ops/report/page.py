"""A report as one HTML page. The user's names and source enter it only escaped, or as JSON that is set as text."""

import base64
import hashlib
import linecache
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2

from cutlass_ops.report import GraphNode, Report
from cutlass_ops.report.layout import lay_out


def render(report: Report, title: str) -> str:
    folder = files("cutlass_ops.report")
    template, script, style = (
        folder.joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "js", "css")
    )
    sources = {node.source for drawing in report.drawings for node in drawing.before}
    data = {
        "graphs": [{"before": _placed(each.before), "after": _placed(each.after)} for each in report.drawings],
        "lines": {source: _line_at(source) for source in sorted(sources) if source},
    }
    # The browser itself then refuses any other script, and any request.
    policy = f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'"
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    return page.render(report=report, title=title, data=data, script=script, style=style, policy=policy)


def _placed(nodes: list[GraphNode]) -> list[dict[str, Any]]:
    places = lay_out(nodes)
    return [asdict(node) | places[node.name]._asdict() for node in nodes]


def _line_at(source: str) -> str:
    path, _, number = source.rpartition(":")
    return linecache.getline(path, int(number)).strip()


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
