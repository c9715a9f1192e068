"""Write catalogue.md from the families' docstrings: `python docs/write_catalogue.py`."""

import inspect
from pathlib import Path

import expfam_jax as ef

_HEAD = """# The catalogue

{count} families in `ef.families`. This page is written by `docs/write_catalogue.py`, and
`help(ef.families.gamma)` may say more about each.

Each has a base measure, a support, a sampler and [the methods](families.md). An argument such as
`trials` or `size` is a fixed number. It may be an array, with one entry per fit or group and never
one per row, and a new value does not recompile. A family of vectors or matrices takes its
dimension from the data.

| family | parameters, support and statistic |
|---|---|
"""


def _row(name: str) -> str:
    factory = getattr(ef.families, name)
    arguments = (
        p.name if p.default is p.empty else f"{p.name}={p.default}"
        for p in inspect.signature(factory).parameters.values()
    )
    summary = " ".join(factory.__doc__.split("\n\n")[0].split()).replace("|", "\\|")
    return f"| `{name}({', '.join(arguments)})` | {summary} |\n"


def page() -> str:
    names = ef.families.__all__
    return _HEAD.format(count=len(names)) + "".join(map(_row, names))


if __name__ == "__main__":
    Path(__file__).with_name("catalogue.md").write_text(page(), encoding="utf-8")
