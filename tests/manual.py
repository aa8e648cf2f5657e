"""The manual's pages, and the code that they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
PAGES = [*MANUAL, "CONTRIBUTING.md", "CHANGELOG.md"]


def read(page):
    return (ROOT / page).read_text()


def blocks(page, languages="python"):
    return re.findall(rf"```(?:{languages})\n(.*?)```", read(page), re.DOTALL)


def snippet(page, containing):
    (found,) = (block for block in blocks(page) if containing in block)
    return found
