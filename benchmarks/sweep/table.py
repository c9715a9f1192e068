"""Running one part of the sweep, and writing the table."""

import importlib
import warnings
from collections.abc import Sequence

import jax

from benchmarks.report import machine, short
from benchmarks.sweep.cells import INTERFACES, SIZES, Row, measure

_HEAD = (
    f"| call | size | first (s) | warm (ms) | fastest peer | {' | '.join(INTERFACES)} |",
    f"|---|---|--:|--:|---|{'--:|' * len(INTERFACES)}",
)


def line(row: Row) -> str:
    def cell(seconds: float | None) -> str:
        if seconds is None:
            return ""
        return f"{short(row.peer_time / seconds)}×" if row.peer else f"{short(seconds * 1e3)} ms"

    cells = (
        f"`{row.call}`",
        row.size,
        f"{max(row.first.values()):.2f}",
        short(next(iter(row.warm.values())) * 1e3),
        row.peer or "",
        *(cell(row.warm.get(interface)) for interface in INTERFACES),
    )
    return f"| {' | '.join(cells)} |"


def rows_of(part: str, selected: Sequence[str] = ()) -> list[Row]:
    """Of the calls and sizes in `selected`; all of either kind if it names none."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    sizes = [size for size in SIZES if size in selected] or SIZES
    names = [name for name in selected if name not in SIZES]
    rows = []
    for call in importlib.import_module(f"benchmarks.sweep.{part}").CALLS:
        for size in sizes if not names or any(name in call.name for name in names) else ():
            if row := measure(call, size):
                rows.append(row)
                print(line(row), flush=True)
    return rows


def page(parts: dict[str, list[Row]]) -> str:
    lines = [
        "# The sweep\n",
        f"Written by `benchmarks/run sweep`; [the method](../docs/speed.md#the-sweep). {machine()}",
    ]
    for part, rows in parts.items():
        about = importlib.import_module(f"benchmarks.sweep.{part}").__doc__
        lines += [f"\n## {part}\n", f"{about}\n", *_HEAD, *map(line, rows)]
    return "\n".join(lines) + "\n"
