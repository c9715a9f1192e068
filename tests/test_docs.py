"""The examples of the README and the manual run, and so does the README's main job."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import expfam_jax as ef

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page):
    assert any("assert" in block for block in EXAMPLES[page])
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})


def test_the_catalogue_page_is_current():
    page = runpy.run_path(ROOT / "docs/write_catalogue.py")["page"]()
    assert (ROOT / "docs/catalogue.md").read_text("utf-8") == page, "run docs/write_catalogue.py"
    assert f"{len(ef.families.__all__)} built-in" in (ROOT / "README.md").read_text("utf-8")


def test_the_flights_job():
    output = subprocess.check_output([sys.executable, ROOT / "examples/flights.py"], text=True)
    assert "327,346 flights" in output
    assert "NO_MLE" in output
    assert float(re.search(r"SciPy's shapes: (\S+)", output)[1]) < 1e-6
