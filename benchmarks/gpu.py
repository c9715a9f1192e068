"""Time the GPU's jobs beside a plain `vmap`, the installed JAX peers, and this library on the CPU.

With --small it only shows that the benchmark works, and needs no GPU.
"""

import argparse
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_jobs import JOBS, Job, Side, on_device
from benchmarks.harness import best_times
from expfam_jax.numerics import backend

_AGREEMENT = 5e-3  # relative, or absolute for an estimate below 1
_LEAST_GAIN = 2  # over the plain vmap
_PLAIN = "plain vmap"


class Peaks(NamedTuple):
    bandwidth: float  # bytes in a second
    arithmetic: float  # float32 operations in a second, at full precision


def _seconds(side: Side, small: bool) -> float:
    return best_times([side], *((1, 1e-3) if small else (3, 0.5)))[0]


def peaks(small: bool) -> Peaks:
    """The best of a sum and a copy, and a large matrix product."""
    n = 256 if small else 8192
    square, wide = jnp.ones((n, n), jnp.float32), jnp.ones((n, 4 * n), jnp.float32)

    def rate(amount: float, function: jax.stages.Wrapped, given: jax.Array) -> float:
        jax.block_until_ready(function(given))
        return amount / _seconds(lambda: function(given), small)

    return Peaks(
        max(
            rate(wide.nbytes, jax.jit(jnp.sum), wide),
            rate(2 * wide.nbytes, jax.jit(jnp.negative), wide),
        ),
        rate(2 * n**3, jax.jit(lambda a: jnp.dot(a, a, precision="highest")), square),
    )


def _on_the_accelerators_path(side: Side) -> Side:
    def call() -> tuple:
        with backend.forced(backend.ACCELERATOR):
            return side()

    return call


def _other_sides(job: Job, one: jax.Array, whole: jax.Array) -> Iterator[tuple[str, Side, int]]:
    """With the factor on each one's time."""
    x, factor = (one, job.copies) if job.sequential else (whole, 1)
    yield _PLAIN, job.plain(x), factor
    for name, make in job.peers.items():
        if find_spec(name):
            yield name, make(x), factor
        else:
            print(f"  {name} is not installed")
    x, factor = (whole, 1) if job.sequential else (one, job.copies)  # a short chain has few lanes
    yield "ours, on the CPU", job.ours(jax.device_put(x, jax.devices("cpu")[0])), factor


def compare(job: Job, best: Peaks, small: bool) -> bool:
    """Print the job's figures, and say whether the sides agreed."""
    print(f"\n{job.name}", flush=True)
    one, whole = on_device(job)
    ours = _on_the_accelerators_path(job.ours(whole))
    expected = np.asarray(ours()[0])
    seconds = _seconds(ours, small) / job.steps
    print(
        f"  {'ours':18}{seconds * 1e3:12.3f} ms   "
        f"{whole.nbytes / seconds / best.bandwidth:.1%} of the bandwidth, "
        f"{len(whole) * job.operations / seconds / best.arithmetic:.1%} of the arithmetic"
    )
    gains, agreed = {}, True
    for name, side, factor in _other_sides(job, one, whole):
        try:
            found = np.asarray(side()[0])
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"  {name} ran out of memory")
            continue
        difference = np.max(np.abs(found - expected[: len(found)]) / np.maximum(abs(found), 1))
        if not difference < _AGREEMENT:
            print(f"  {name} DISAGREES with ours, by {difference:.1e}")
            agreed = False
            continue
        gains[name] = (taken := factor * _seconds(side, small) / job.steps) / seconds
        scaled = f", timed on 1/{factor} of the data" * (factor > 1)
        print(
            f"  {name:18}{taken * 1e3:12.3f} ms   {gains[name]:.3g}× ours, "
            f"agrees to {difference:.0e}{scaled}",
            flush=True,
        )
    if job.target and not small:
        print(f"  under {job.target * 1e3:g} ms, the target on an H100: {seconds < job.target}")
        if _PLAIN in gains:
            print(f"  at least {_LEAST_GAIN}× the {_PLAIN}: {gains[_PLAIN] >= _LEAST_GAIN}")
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny data")
    small, device = parser.parse_args().small, jax.devices()[0]
    if device.platform == "cpu" and not small:
        parser.exit(1, 'JAX sees no GPU. Run pip install ".[cuda]", or pass --small.\n')
    if device.platform == "cpu":
        print("There is no GPU. The GPU's path runs on the CPU, and no figure below is a GPU's.")
    best = peaks(small)
    print(
        f"{device.device_kind}, JAX {jax.__version__}. Measured peaks: "
        f"{best.bandwidth / 1e9:,.0f} GB/s and {best.arithmetic / 1e9:,.0f} GFLOP/s in float32."
    )
    with jax.enable_x64(False):  # importing glmax turns it on
        agreed = [compare(prepare(small), best, small) for prepare in JOBS]
    if not all(agreed):
        parser.exit(1, "Some answers disagree.\n")


if __name__ == "__main__":
    main()
