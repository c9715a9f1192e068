"""What only a new process can measure: the first call, and peak memory. Prints one line."""

import resource
import sys
import time

import numpy as np

import expfam_jax as ef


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


def memory() -> str:
    x = np.random.default_rng(0).standard_gamma(3, (1_000_000, 100))
    _ = ef.fit(ef.families.gamma(), x).stderr
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return (
        "A million gamma fits of 100 rows, with standard errors, peak at "
        f"{(peak - x.nbytes) / 1e9:.2f} GB beyond their {x.nbytes / 1e9:.1f} GB of input, "
        "Python and JAX included."
    )


if __name__ == "__main__":
    print({"first_call": first_call, "first_glm": first_glm, "memory": memory}[sys.argv[1]]())
