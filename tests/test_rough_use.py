"""Every verb under odd input, threads, Ctrl-C and sizes past its limits."""

import _thread
import gc
import itertools
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import expfam_jax as ef
from expfam_jax.core import batching, crowding
from expfam_jax.core.mode import FLOAT64
from tests.checks import assert_close

F, Status = ef.families, ef.Status
NORMAL = F.normal()
VERBS = {
    "fit": lambda x: ef.fit(NORMAL, x),
    "summarize": lambda x: ef.fit(NORMAL, ef.summarize(NORMAL, x)),
    "glm": lambda x: ef.glm(NORMAL, np.ones((len(x), 1)), x),
    "em": lambda x: ef.em(ef.latent.mixture(NORMAL, 2), x),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([], ValueError, "no rows"),
        ([1, 2, np.inf, 4], ValueError, "In row 2, . is inf"),
        ([1, np.nan, 3, 4], ValueError, "In row 1, .*nan_policy"),
        (["1", "2", "3"], TypeError, "must hold real numbers"),
        (np.array([1, {}, 3], object), TypeError, "it holds {}"),
        ([[1, 2], [3]], ValueError, "ragged"),
    ],
    ids=["empty", "infinite", "missing", "strings", "objects", "ragged"],
)
def test_bad_input_is_refused_with_its_cause(verb, x, error, message):
    with pytest.raises(error, match=message):
        VERBS[verb](x)


@pytest.mark.parametrize("x", [[1.5], [1.5] * 9], ids=["one row", "constant"])
def test_data_with_no_spread_give_no_variance(x):
    for verb, status in [("fit", "NO_MLE"), ("summarize", "NO_MLE"), ("em", "DEGENERATE")]:
        with pytest.warns(ef.FitWarning, match=status):
            assert VERBS[verb](x).status == Status[status]
    regression = VERBS["glm"](x)
    assert_close(regression.coef, [1.5])
    assert not regression.stderr > 1e-12


def test_an_interval_needs_rows():
    with pytest.raises(ValueError, match="array of rows"):
        ef.em(ef.latent.censored(NORMAL), ef.Interval(1.0, 2.0))


def test_calls_from_several_threads(rng):
    x = rng.normal(5.0 * (rng.random((3, 60)) < 0.5))
    many = rng.normal(size=(3, 3000, 40))  # each of these uses the library's own threads too
    jobs = [*itertools.product(VERBS.values(), x), *itertools.product([VERBS["fit"]], many)]

    def run(verb, x):
        return verb(x).log_likelihood

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, *zip(*jobs, strict=True)))
    for found, job in zip(together, jobs, strict=True):
        assert found.dtype == np.float64
        np.testing.assert_array_equal(found, run(*job))
    assert not jax.config.jax_enable_x64


@pytest.fixture
def _interruptible():
    """A background job ignores Ctrl-C, and so does JAX's hook in the garbage collector."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    yield
    gc.enable()
    signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(not crowding._HELD.exists(), reason="only Linux counts memory maps")
@pytest.mark.parametrize(("allowed", "releases"), [(10, 1), (10**9, 0)])
def test_programs_are_released_before_the_maps_run_out(monkeypatch, tmp_path, allowed, releases):
    (tmp_path / "allowed").write_text(f"{allowed}\n")
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr(crowding, "_ALLOWED", tmp_path / "allowed")
    monkeypatch.setattr(crowding, "_new_kernels", crowding._BETWEEN_COUNTS - 1)
    family = ef.Family(lambda eta: eta**2 / 2, lambda x: x)
    assert [family.mean(3.0) for _ in range(3)] == [3, 3, 3]
    assert len(cleared) == releases


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_drops_the_rest_of_a_batch():
    begun = itertools.count()

    def work(x):
        if next(begun) == 0:
            _thread.interrupt_main()
        time.sleep(0.01)
        return x

    def kernel(x):
        return jax.pure_callback(work, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.raises(KeyboardInterrupt):
        batching.map_fits(FLOAT64, kernel, (np.ones(2000, np.float32),), cost=2**30)
    assert_close(ef.fit(NORMAL, np.tile([1, 3], (50_000, 1))).params, {"mean": 2, "variance": 1})
    assert next(begun) < 1000


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_is_heard_within_one_long_fit(monkeypatch):
    run, launched = batching._run_packed, []

    def launch(*arguments):
        launched.append(run(*arguments))
        threading.Timer(0.02, _thread.interrupt_main).start()
        return launched[0]

    def kernel(x):
        return jax.lax.fori_loop(0, 40_000, lambda _, x: jax.numpy.sin(x) + 1, x)

    monkeypatch.setattr(batching, "_run_packed", launch)
    with pytest.raises(KeyboardInterrupt):
        batching.map_fits(FLOAT64, kernel, (np.ones((1, 8192), np.float32),), cost=2**30)
    [found] = launched[0].buffers
    assert not found.is_ready()
    found.block_until_ready()


def ones(*shape):
    return np.broadcast_to(1.0, shape)


def squares(statistic):
    return ef.Family(log_partition=lambda eta: (eta**2).sum(), statistic=statistic, event_ndim=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.fit(squares(lambda x: x), ones(3, 60_000)), "2,048 parameters"),
        (lambda: ef.fit(squares(lambda x: x[:, None] * x), ones(3, 60_000)), "33,554,432 entries"),
        (lambda: ef.fit(F.multivariate_normal(), ones(3, 60_000)), "4,096 rows"),
        (lambda: ef.fit(F.wishart(), ones(3, 6000, 6000)), "4,096 rows"),
        (lambda: ef.fit(F.ising(), ones(3, 60)), "16 spins"),
        (lambda: F.categorical(10**9), "4,194,304"),
        (lambda: NORMAL.sample(0, (0.0, -1.0), (10**6, 10**6)), "4,294,967,296 draws"),
        (lambda: ef.glm(F.poisson(), ones(10**6, 10**5), ones(10**6)), "2,048 coefficients"),
        (lambda: ef.latent.mixture(NORMAL, 10**8), "1,024"),
        (lambda: ef.em(ef.latent.hmm(NORMAL, 1024), np.arange(100.0)), "4,194,304 parameters"),
        (lambda: ef.em(ef.latent.missing_normal(), ones(5, 30_000)), "4,096 rows"),
    ],
)
def test_a_size_past_a_limit_is_refused_before_it_is_allocated(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
