"""Data larger than memory: peak memory, passes, and float32 against float64.

python -m benchmarks.streams [--size 0.001] [job ...]
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

CHUNK = 2**21  # rows
MIXTURE = ef.latent.mixture(ef.families.normal(), 2)


def two_normals(rng: np.random.Generator, rows: int) -> np.ndarray:
    return (
        rng.standard_normal(rows, np.float32)
        + np.float32(4) * (rng.random(rows, np.float32) < 0.3)
        + 10
    )


def gammas(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.standard_gamma(3, rows, np.float32)


class Repeated:
    """So many gigabytes of float64, as fresh copies of a few chunks. It counts its passes."""

    def __init__(self, draw: Callable[..., np.ndarray], gigabytes: float) -> None:
        rng, self.passes = np.random.default_rng(0), 0
        self.chunks = [draw(rng, CHUNK).astype(float) for _ in range(4)]
        self.count = max(1, round(gigabytes * 1e9 / self.chunks[0].nbytes))

    def __iter__(self) -> Iterator[np.ndarray]:
        self.passes += 1
        return map(np.copy, itertools.islice(itertools.cycle(self.chunks), self.count))


def report(name: str, fit: Callable[[], Any], source: Repeated) -> None:
    began = time.perf_counter()
    result = fit()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    size = source.count * source.chunks[0].nbytes
    print(
        f"{name}: {size / 1e9:.2f} GB, {ef.Status(int(result.status)).name}, "
        f"{source.passes} passes, {time.perf_counter() - began:.1f} s, peak {peak / 1e9:.2f} GB"
    )


def fit_stream(size: float) -> None:
    source = Repeated(gammas, 16 * size)
    report("fit, gamma", lambda: ef.fit(ef.families.gamma(), ef.Chunks(source)), source)


def fit_file(size: float) -> None:
    source = Repeated(gammas, 2 * size)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "x").open("wb") as file:
            file.writelines(source)
        x = np.memmap(path, float, "r")
        report("fit, gamma, np.memmap", lambda: ef.fit(ef.families.gamma(), x), source)


def em_stream(size: float) -> None:
    source = Repeated(two_normals, 2 * size)
    report("em, two normals", lambda: ef.em(MIXTURE, ef.Chunks(source)), source)


def counts(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Each row holds a column of ones, two more columns, and a Poisson response."""
    table = rng.standard_normal((rows, 4), np.float32)
    table[:, 0] = 1
    table[:, 3] = rng.poisson(np.exp(table[:, :3] @ np.float32([0.5, 0.2, -0.3])))
    return table


def regress(rows: Any) -> ef.GLMResult:
    poisson = ef.families.poisson()
    if not isinstance(rows, ef.Chunks):
        return ef.glm(poisson, rows[:, :3], rows[:, 3])
    return ef.glm(poisson, ef.Chunks(lambda: ((a[:, :3], a[:, 3]) for a in rows)))


def glm_stream(size: float) -> None:
    source = Repeated(counts, 16 * size)
    report("glm, Poisson", lambda: regress(ef.Chunks(source)), source)


def distance(found: Any, exact: Any) -> float:
    """The greatest, in standard errors."""
    field = "coef" if isinstance(exact, ef.GLMResult) else "params"
    parts = jax.device_get((getattr(found, field), getattr(exact, field), exact.stderr))
    return max(jax.tree.leaves(jax.tree.map(lambda a, b, e: np.max(abs(a - b) / e), *parts)))


def compare(name: str, verb: Callable[[Any], Any], x: np.ndarray) -> None:
    """The same float32 rows go in as NumPy arrays, for float64, and as JAX arrays."""
    parts = np.split(x, range(CHUNK, len(x), CHUNK))
    exact = verb(ef.Chunks(parts))
    for way, rows in [("streamed", ef.Chunks(lambda: map(jnp.asarray, parts))), ("in memory", x)]:
        found = verb(rows if way == "streamed" else jnp.asarray(rows))
        print(
            f"{name}, {len(x):,} rows in float32, {way}: {ef.Status(int(found.status)).name}, "
            f"{distance(found, exact):.4f} standard errors from float64"
        )


def fit_float32(size: float) -> None:
    rng, rows = np.random.default_rng(0), int(1e8 * size)
    compare("fit, gamma", lambda x: ef.fit(ef.families.gamma(), x), gammas(rng, rows))
    compare("fit, normal", lambda x: ef.fit(ef.families.normal(), x), two_normals(rng, rows))


def glm_float32(size: float) -> None:
    compare("glm, Poisson", regress, counts(np.random.default_rng(0), int(1e8 * size)))


def em_float32(size: float) -> None:
    x = two_normals(np.random.default_rng(0), int(1e8 * size))
    compare("em, two normals", lambda x: ef.em(MIXTURE, x), x)


JOBS = {
    job.__name__: job
    for job in (fit_stream, fit_file, glm_stream, em_stream, fit_float32, glm_float32, em_float32)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--size", type=float, default=1.0, help="a factor on the number of rows")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    if len(options.jobs) == 1:
        JOBS[options.jobs[0]](options.size)
        return
    for job in options.jobs:  # each in a process of its own, which has its own peak
        command = [sys.executable, "-m", "benchmarks.streams", job, f"--size={options.size}"]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
