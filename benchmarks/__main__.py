"""Run the jobs whose names contain an argument; with no argument, run all and write the results."""

import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import jax

import expfam_jax as ef
from benchmarks import catalogue, em, fit, fresh, glm, inference, report
from benchmarks.harness import measure


def main(selected: list[str]) -> None:
    # First, while this process is small: a child's peak memory starts from its parent's.
    notes = [
        subprocess.check_output([sys.executable, "-m", "benchmarks.fresh", name], text=True).strip()
        for name in (() if selected else fresh.NOTES)
    ]
    timings = []
    for job in (*fit.JOBS, *glm.JOBS, *em.JOBS, *inference.JOBS):
        if selected and not any(part in job.name for part in selected):
            continue
        if find_spec(job.needs) is None:
            notes.append(f"Skipped, since {job.needs} is not installed: {job.name}.")
            continue
        with jax.enable_x64(job.double):
            timings.append(measure(job))
        print(report.row(timings[-1]), flush=True)
    notes += [timing.note for timing in timings if timing.note]
    rows = []
    for case in catalogue.CASES:
        if not selected or "catalogue" in selected or case.family.name in selected:
            with (
                jax.enable_x64(True),
                warnings.catch_warnings(action="ignore", category=ef.FitWarning),
            ):
                rows.append(catalogue.measure(case))
            print(report.family_row(rows[-1]), flush=True)
            jax.clear_caches()
    print(*notes, sep="\n")
    if not selected:
        backend = jax.default_backend()
        stem = Path(__file__).parent / ("results" if backend == "cpu" else f"results-{backend}")
        text = report.table(timings, rows, notes, f"{stem.name}.png")
        stem.with_suffix(".md").write_text(text, encoding="utf-8")
        report.chart(timings, stem.with_suffix(".png"))


main(sys.argv[1:])
