"""The notes, each from a new process: first and small calls, growth and memory. Prints one line."""

import compileall
import resource
import subprocess
import sys
import time
import timeit
from functools import partial

import jax
import numpy as np

import expfam_jax as ef
from benchmarks import em
from benchmarks.harness import best_times


def _floor(found: float, floor: float, unit: str = "") -> str:
    return f"(floor {floor:g}{unit}{'' if found <= floor else ', missed'})"


def importing() -> str:
    compileall.compile_dir(ef.__path__[0], quiet=1)  # as installing does
    code = "import jax, time; t = time.time(); import expfam_jax; print(time.time() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
    return (
        f"`import expfam_jax` adds {seconds:.2f} s to importing JAX {_floor(seconds, 0.2, ' s')}."
    )


def first_call() -> str:
    x = np.random.default_rng(0).gamma(3, size=(1000, 100))
    start = time.perf_counter()
    _ = ef.fit(ef.families.gamma(), x).stderr
    seconds = time.perf_counter() - start
    return (
        f"The first gamma fit of a process takes {seconds:.2f} s, compiling and standard errors "
        f"included {_floor(seconds, 1.5, ' s')}."
    )


def first_glm() -> str:
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 5))])
    y = rng.poisson(np.exp(1 + rng.uniform(-0.3, 0.3, (1000, 6)) @ X.T))
    start = time.perf_counter()
    _ = ef.glm(ef.families.poisson(), X, y).stderr
    seconds = time.perf_counter() - start
    return (
        f"The first Poisson glm of a process takes {seconds:.2f} s, compiling and standard errors "
        f"included {_floor(seconds, 2.5, ' s')}."
    )


def first_em() -> str:
    rng = np.random.default_rng(0)
    x = rng.normal(4.0 * (rng.random(1000) < 0.4))
    start = time.perf_counter()
    _ = ef.em(ef.latent.mixture(ef.families.normal(), 2), x).params
    seconds = time.perf_counter() - start
    return (
        f"The first em of a process, two normals on 1,000 rows, takes {seconds:.2f} s, compiling "
        f"and restarts included {_floor(seconds, 4, ' s')}."
    )


def small_call() -> str:
    x, gamma = np.random.default_rng(0).gamma(3, size=100), ef.families.gamma()
    calls = [lambda: ef.fit(gamma, x).params, lambda: ef.fit(gamma, x).stderr]
    bare, whole = (1e6 * min(timeit.repeat(call, number=200)) / 200 for call in calls)
    return (
        f"One warm gamma fit of 100 NumPy rows takes {bare:.0f} µs {_floor(bare, 300, ' µs')}, and "
        f"{whole:.0f} µs with its standard errors."
    )


def lengths() -> str:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    x = np.random.default_rng(0).gamma(3, size=100_000)
    for n in np.geomspace(50, len(x), 200).astype(int):
        _ = ef.fit(ef.families.gamma(), x[:n]).stderr
    count = sum(name.endswith("backend_compile_duration") for name in events)
    return (
        f"200 gamma fits of 200 lengths, from 50 to 100,000 rows, compile {count} times "
        f"{_floor(count, 12)}."
    )


def growth() -> str:
    rng, F = np.random.default_rng(0), ef.families
    X = np.column_stack([np.ones(3_000_000), rng.normal(size=(3_000_000, 5))])
    x, y = rng.gamma(3, size=30_000_000), rng.poisson(3, 30_000_000).astype(float)
    points, init = em.clusters(1_000_000, 4, 5)
    mixture = ef.latent.mixture(F.multivariate_normal(), 5)
    jobs = {
        "`fit`'s rows": lambda n: ef.fit(F.gamma(), x[: 3_000_000 * n]).stderr,
        "`fit`'s fits": lambda n: ef.fit(F.gamma(), x.reshape(-1, 100)[: 30_000 * n]).stderr,
        "`glm`'s rows": lambda n: ef.glm(F.poisson(), X[: 300_000 * n], y[: 300_000 * n]).stderr,
        "`glm`'s fits": lambda n: (
            ef.glm(F.poisson(), X[:200], y.reshape(-1, 200)[: 15_000 * n]).coef
        ),
        "`em`'s rows": lambda n: em.plain_steps(mixture, points[: 100_000 * n], init, 10).params,
    }
    factors = {}
    for name, job in jobs.items():
        small, large = best_times([partial(job, 1), partial(job, 10)])
        factors[name] = large / small
    listed = ", ".join(f"{factor:.1f}× for {name}" for name, factor in factors.items())
    floor = _floor(max(factors.values()), 12, "×")
    return f"Ten times the size multiplies the time by {listed} {floor}."


def _peak_beyond(x: np.ndarray) -> float:
    """In GB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - x.nbytes) / 1e9


def memory() -> str:
    x = np.random.default_rng(0).standard_gamma(3, (1_000_000, 100))
    _ = ef.fit(ef.families.gamma(), x).stderr
    extra = _peak_beyond(x)
    return (
        f"A million gamma fits of 100 rows, with standard errors, peak at {extra:.2f} GB beyond "
        f"their {x.nbytes / 1e9:.1f} GB of input, Python and JAX included "
        f"{_floor(extra, 1, ' GB')}."
    )


def em_memory() -> str:
    x, init = em.clusters(10_000_000, 8, 16)
    _ = em.plain_steps(ef.latent.mixture(ef.families.multivariate_normal(), 16), x, init, 3).params
    extra = _peak_beyond(x)
    return (
        f"Three steps of a mixture of 16 normals on 10 million × 8 rows peak at {extra:.2f} GB "
        f"beyond their {x.nbytes / 1e9:.2f} GB of input, Python and JAX included "
        f"{_floor(extra, 1, ' GB')}."
    )


def em_steps() -> str:
    """The days with each number of death notices in The Times, from Hasselblad (1969), JASA."""
    days = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
    model = ef.latent.mixture(ef.families.poisson(), 2)
    result = ef.em(
        model, np.arange(10), weights=days, init={"weights": [0.3, 0.7], "rate": [1, 2.5]}
    )
    assert result.converged
    return (
        f"Hasselblad's mixture of two Poissons takes {result.n_iter} E-steps from (0.3, 1, 2.5), "
        f"where plain EM takes 2,586 and R's SQUAREM 72 {_floor(result.n_iter, 36)}."
    )


_TIMES = importing, first_call, first_glm, first_em, small_call, lengths, growth
NOTES = {note.__name__: note for note in (*_TIMES, memory, em_memory, em_steps)}

if __name__ == "__main__":
    print(NOTES[sys.argv[1]]())
