"""The table and the chart."""

import os
import platform
from importlib import metadata
from pathlib import Path

import jax
from matplotlib.figure import Figure

from benchmarks.catalogue import Row
from benchmarks.harness import Timing


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    installed = {package.name: package.version for package in metadata.distributions()}
    shown = ("jax", "efax", "scipy", "glmax", "glum", "pydeseq2", "scikit-learn", "statsmodels")
    shown += ("gmmx", "hmmlearn", "dynamax")
    versions = ", ".join(f"{name} {installed[name]}" for name in shown if name in installed)
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, "
        f"back end {jax.devices()[0].device_kind}. Python {platform.python_version()}, {versions}."
    )


def short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def row(timing: Timing) -> str:
    job, ratio = timing.job, timing.ratio
    floor = "" if job.floor is None else f"{job.floor:g}×{'' if ratio >= job.floor else ' missed'}"
    times = (short(seconds * 1e3) for seconds in (timing.ours, timing.peer))
    difference = "see the notes" if timing.difference is None else f"{timing.difference:.0e}"
    cells = (job.name, job.peer, *times, f"{ratio:.3g}×", floor, difference)
    return f"| {' | '.join(cells)} |"


def family_row(found: Row) -> str:
    case, (seconds, peer) = found.case, found.peer or (None, "")
    floor = f"{case.floor:g}× the peer" if case.iterates else "2 passes"
    cells = (
        f"`{case.family!r}`",
        f"{case.fits:,}",
        short(found.ours * 1e3),
        peer,
        f"{short(seconds / found.ours)}×" if seconds else "",
        short(found.ours / found.bare),
        floor + {True: "", False: " missed", None: " not tested"}[found.meets_floor],
    )
    return f"| {' | '.join(cells)} |"


def table(timings: list[Timing], rows: list[Row], notes: list[str], picture: str) -> str:
    return "\n".join(
        [
            "# Benchmark results\n",
            f"Written by `benchmarks/run`; [the method](../docs/speed.md). {machine()}\n",
            "| job | peer | ours (ms) | peer (ms) | ratio | floor | largest relative difference |",
            "|---|---|--:|--:|--:|--:|--:|",
            *map(row, timings),
            "",
            *(f"- {note}" for note in notes),
            f"\n![The ratios of the table]({picture})\n",
            "## Every family\n",
            "| family | fits | ours (ms) | fastest peer | ratio | bare passes | floor |",
            "|---|--:|--:|---|--:|--:|--:|",
            *map(family_row, rows),
            "",
        ]
    )


def chart(timings: list[Timing], path: Path) -> None:
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(timings)), layout="constrained")
    axes = figure.subplots()
    names = [f"{timing.job.name} (vs {timing.job.peer})" for timing in timings]
    ratios = [timing.ratio for timing in timings]
    colours = ["#3b75af" if ratio >= 1 else "#c44e52" for ratio in ratios]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    axes.secondary_yaxis("right").set_ticks(range(len(ratios)), [f"{r:.3g}×" for r in ratios])
    floors = [(t.job.floor, k) for k, t in enumerate(timings) if t.job.floor]
    axes.scatter(*zip(*floors, strict=True), marker="|", s=250, color="black", label="floor")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(min(1, *ratios) / 2, max(ratios) * 2), xlabel="the peer's time / ours"
    )
    axes.set_ylim(len(ratios), -1)
    axes.legend(loc="lower right", markerscale=0.5)
    axes.spines["top"].set_visible(False)
    figure.savefig(path, dpi=110)
