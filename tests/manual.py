"""The manual's pages and their examples. The tests of each environment run those of its fence."""

import re
from pathlib import Path

from tests.processes import ROOT
from tests.simulation import summary

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
TENSORFLOW, JAX, TORCH = "python", "python jax", "python torch"
BLOCK = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def code(page, fence):
    """The page's blocks with that fence, as one program."""
    return "\n".join(text for kind, text in BLOCK.findall(PAGES[page]) if kind == fence)


def pages_with(fence):
    pages = [page for page in PAGES if code(page, fence)]
    assert pages, f"No page has an example in ```{fence}."
    return pages


def run_page(page, fence):
    """Runs its examples, and returns the summary of each run that they leave."""
    exec(compile(code(page, fence), page, "exec"), {})
    return [summary(folder) for folder in Path("runs").iterdir()]
