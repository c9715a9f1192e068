"""The notes, each from a new process: first calls, peak memory and a count. Prints one line."""

import resource
import sys
import time

import numpy as np

import expfam_jax as ef
from benchmarks import em


def first_call() -> str:
    x = np.random.default_rng(0).gamma(3, size=(1000, 100))
    start = time.perf_counter()
    result = ef.fit(ef.families.gamma(), x)
    fitted = time.perf_counter()
    _ = result.stderr
    return (
        f"The first gamma fit of a process takes {fitted - start:.2f} s, compiling included, and "
        f"its standard errors {time.perf_counter() - fitted:.2f} s more."
    )


def first_glm() -> str:
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 5))])
    y = rng.poisson(np.exp(1 + rng.uniform(-0.3, 0.3, (1000, 6)) @ X.T))
    start = time.perf_counter()
    _ = ef.glm(ef.families.poisson(), X, y).stderr
    seconds, floor = time.perf_counter() - start, 2.5
    return (
        f"The first Poisson glm of a process takes {seconds:.2f} s, compiling and standard errors "
        f"included (floor {floor} s{'' if seconds <= floor else ', missed'})."
    )


def first_em() -> str:
    rng = np.random.default_rng(0)
    x = rng.normal(4.0 * (rng.random(1000) < 0.4))
    start = time.perf_counter()
    _ = ef.em(ef.latent.mixture(ef.families.normal(), 2), x).params
    seconds, floor = time.perf_counter() - start, 4
    return (
        f"The first em of a process, two normals on 1,000 rows, takes {seconds:.2f} s, compiling "
        f"and restarts included (floor {floor} s{'' if seconds <= floor else ', missed'})."
    )


def _peak_beyond(x: np.ndarray) -> float:
    """In GB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - x.nbytes) / 1e9


def memory() -> str:
    x = np.random.default_rng(0).standard_gamma(3, (1_000_000, 100))
    _ = ef.fit(ef.families.gamma(), x).stderr
    return (
        "A million gamma fits of 100 rows, with standard errors, peak at "
        f"{_peak_beyond(x):.2f} GB beyond their {x.nbytes / 1e9:.1f} GB of input, "
        "Python and JAX included."
    )


def em_memory() -> str:
    x, init = em.clusters(10_000_000, 8, 16)
    _ = em.plain_steps(ef.latent.mixture(ef.families.multivariate_normal(), 16), x, init, 3).params
    extra, floor = _peak_beyond(x), 1
    return (
        f"Three steps of a mixture of 16 normals on 10 million × 8 rows peak at {extra:.2f} GB "
        f"beyond their {x.nbytes / 1e9:.2f} GB of input, Python and JAX included "
        f"(floor {floor} GB{'' if extra <= floor else ', missed'})."
    )


def em_steps() -> str:
    """The days with each number of death notices in The Times, from Hasselblad (1969), JASA."""
    days = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
    model = ef.latent.mixture(ef.families.poisson(), 2)
    result = ef.em(
        model, np.arange(10), weights=days, init={"weights": [0.3, 0.7], "rate": [1, 2.5]}
    )
    floor = 36
    met = result.converged and result.n_iter <= floor
    return (
        f"Hasselblad's mixture of two Poissons takes {result.n_iter} E-steps from (0.3, 1, 2.5), "
        f"where plain EM takes 2,586 and R's SQUAREM 72 (floor {floor}{'' if met else ', missed'})."
    )


NOTES = {
    note.__name__: note for note in (first_call, first_glm, first_em, memory, em_memory, em_steps)
}

if __name__ == "__main__":
    print(NOTES[sys.argv[1]]())
