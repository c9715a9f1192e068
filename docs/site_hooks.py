"""Brings the README and the benchmark's results into the site, and points their links there."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_BORROWED = {
    "index.md": "README.md",
    "results.md": "benchmarks/results.md",
    "results.png": "benchmarks/results.png",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, source in _BORROWED.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / source)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\((?:\.\./)?(?:docs|benchmarks)/", "](", markdown)
