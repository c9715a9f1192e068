"""Run the jobs whose names contain an argument; with no argument, run all and write the results."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax

from benchmarks import fit, report
from benchmarks.harness import measure


def main(selected: list[str]) -> None:
    # First, while this process is small: a child's peak memory starts from its parent's.
    notes = [
        subprocess.check_output([sys.executable, "-m", "benchmarks.fresh", name], text=True).strip()
        for name in (() if selected else ("first_call", "memory"))
    ]
    timings = []
    for job in fit.JOBS:
        if selected and not any(part in job.name for part in selected):
            continue
        if find_spec(job.needs) is None:
            notes.append(f"Skipped, since {job.needs} is not installed: {job.name}.")
            continue
        with jax.enable_x64(True):
            timings.append(measure(job))
        print(report.row(timings[-1]), flush=True)
    print(*notes, sep="\n")
    if not selected:
        folder = Path(__file__).parent
        (folder / "results.md").write_text(report.table(timings, notes), encoding="utf-8")
        report.chart(timings, folder / "results.png")


main(sys.argv[1:])
