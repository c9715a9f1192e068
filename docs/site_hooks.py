"""For the site: it borrows the README and the benchmark's results, and shows examples as code."""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_BORROWED = {
    "index.md": "README.md",
    "results.md": "benchmarks/results.md",
    "sweep.md": "benchmarks/sweep.md",
    "results.png": "benchmarks/results.png",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, source in _BORROWED.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / source)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\((?:\.\./)?(?:docs|benchmarks)/", "](", markdown)


class FenceExamples(griffe.Extension):
    """A docstring ends with its examples, which Markdown would take for quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
