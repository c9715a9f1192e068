"""Run the sweep. With no argument, write its table; else `PART [NAME ...]` prints some rows."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.sweep import table

PARTS = ("fit", "methods", "glm", "em", "inference")

if __name__ == "__main__":
    if sys.argv[1:]:
        table.rows_of(sys.argv[1], sys.argv[2:])
    else:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            parts = dict(zip(PARTS, pool.map(table.rows_of, PARTS), strict=True))
        (Path(__file__).parents[1] / "sweep.md").write_text(table.page(parts), encoding="utf-8")
