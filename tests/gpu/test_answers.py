"""The accelerator's path gives the answers of float64 on the CPU."""

import contextlib
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from benchmarks import em, fit, glm, textbook
from expfam_jax.core import batching
from expfam_jax.core.mode import enter
from expfam_jax.latent import chains
from expfam_jax.latent.records import NEVER, Rows
from expfam_jax.latent.viterbi import viterbi
from expfam_jax.numerics import backend, triangular
from tests.checks import assert_close
from tests.gpu.conftest import ON_GPU
from tests.slow import needs_every_family

F = ef.families
TIMES = 1000 if ON_GPU else 1  # as much data
STEPS = 3

pytestmark = pytest.mark.usefixtures("accelerator")


@contextlib.contextmanager
def on_the_cpu():
    with backend.forced(None), jax.default_device("cpu"), jax.enable_x64(True):
        yield


def in_float64(function, *arguments):
    with on_the_cpu():
        return jax.tree.map(np.asarray, function(*arguments))


def single(array):
    """Rounded, so that both precisions get the same data."""
    return array.astype(np.float32).astype(np.float64)


def assert_within_errors(found, expected, stderr):
    assert found.dtype == np.float32
    assert (np.abs(np.asarray(found) - expected) < 0.1 * np.asarray(stderr)).all()


@pytest.mark.parametrize("shape", [(700 * TIMES, 100), (1, 40_001 * TIMES)], ids=["many", "long"])
def test_gamma(shape):
    x = single(fit.gamma_samples(*shape))
    result = ef.fit(F.gamma(), jnp.asarray(x))
    assert result.status.devices() == {jax.devices()[0]}
    expected = in_float64(textbook.gamma_shape, x)
    assert_within_errors(result.params["shape"], expected, expected * np.sqrt(2 / shape[1]))


def test_numpy_input_is_sent_by_several_threads_a_block_at_a_time(monkeypatch):
    x, run, calls = fit.gamma_samples(700 * TIMES), batching._run, []

    def watched(*arguments):
        largest = max(leaf.size for leaf in jax.tree.leaves(arguments[4]))
        calls.append((threading.get_ident(), backend.current(), largest))
        return run(*arguments)

    monkeypatch.setattr(batching, "_run", watched)
    shapes = ef.fit(F.gamma(), x).params["shape"]
    threads, settings, sizes = map(set, zip(*calls, strict=True))
    assert len(threads - {threading.get_ident()}) > 1
    assert settings == {backend.current()}
    assert max(sizes) < 2 * backend.current().task
    assert isinstance(shapes, np.ndarray)
    assert_close(shapes, in_float64(textbook.gamma_shape, x))


@pytest.mark.parametrize("shape", [(200 * TIMES, 200), (1, 9001 * TIMES)], ids=["many", "long"])
def test_poisson_regression(shape, request):
    needs_every_family(request, shape[0] == 1 and not ON_GPU)
    X, y = map(single, glm.poisson_samples(*shape, 6))
    result = ef.glm(F.poisson(), jnp.asarray(X), jnp.asarray(y))
    expected = in_float64(textbook.poisson_coefficients, X, y)
    assert_within_errors(result.coef, expected, result.stderr)


def _mixture():
    x, init = em.clusters(3001 * TIMES, 8, 3)
    return ef.latent.mixture(F.multivariate_normal(), 3), textbook.mixture, x, init


def _chain():
    [x], init = em.chains(1, 250 * TIMES)
    return ef.latent.hmm(F.normal(), em.STATES), textbook.hmm, x, init


@pytest.mark.parametrize("case", [_mixture, _chain])
def test_em_takes_the_textbooks_steps_without_returning_between_them(case, monkeypatch, request):
    needs_every_family(request, case is _chain and not ON_GPU)  # the benchmark checks it too
    model, plain, x, init = case()
    run, calls = batching._run, []
    monkeypatch.setattr(batching, "_run", lambda *given: calls.append(1) or run(*given))
    result = em.plain_steps(model, jnp.asarray(x), init, STEPS)
    expected = dict(zip(init, in_float64(plain, STEPS, x, *init.values()), strict=True))
    assert_close(result.params, expected, rtol=1e-3, atol=1e-4)
    few = len(calls)
    assert em.plain_steps(model, jnp.asarray(x), init, 10 * STEPS).n_iter == 10 * STEPS
    assert len(calls) == 2 * few


@partial(jax.jit, static_argnums=0)
def _decoded(in_logs, logs, emissions, first):
    rows, k = emissions.shape
    lanes = chains.lanes_for(rows, k)
    laid_out = jax.tree.map(
        lambda a, fill: chains.into_lanes(a, lanes, fill),
        Rows(emissions, None, first, jnp.ones(rows)),
        Rows(0, None, True, 0),
    )
    found = chains.smooth(logs, laid_out, lambda step: step.x.T, None, in_logs)
    by_row = (chains.out_of_lanes(a, rows) for a in (found.logs, found.states))
    return *by_row, found.counts, viterbi(logs, emissions, first)


@pytest.mark.parametrize("zeros", [False, True])
def test_the_parallel_scan_joins_lanes_as_the_cpu_does(zeros, rng, request):
    needs_every_family(request, not (zeros or ON_GPU))
    rows = 211 * TIMES
    logs = np.log(rng.dirichlet(np.ones(3), 4) + 30 * np.eye(4, 3, -1))  # with a long memory
    logs = np.where(zeros & np.eye(4, 3, -2, dtype=bool), NEVER, logs)
    logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
    given = logs, rng.normal(0, 0.5, (rows, 3)), np.isin(np.arange(rows), [0, 62, 100, 101])
    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, _decoded(zeros, *given))
    assert_close(found, in_float64(_decoded, zeros, *given), atol=1e-9)


def test_a_batch_of_large_factorisations(rng):
    columns = rng.normal(size=(60, 30, 3))
    gram = np.einsum("nif,njf->ijf", columns, columns)
    root = jax.jit(lambda a: triangular.reduce(a, True).root)(jnp.asarray(gram))
    found = np.einsum("ikf,jkf->fij", *[np.asarray(root)] * 2)
    assert_close(found, np.linalg.inv(gram.T), atol=1e-5)


def test_a_new_number_of_picked_fits_seldom_compiles():
    traces, source = [], jnp.arange(50.0)

    def kernel(x):
        traces.append(x.shape)
        return 2 * x

    def gather(source, index):
        return (source[index],)

    with enter(source) as mode:
        assert not mode.on_host
        for count in (5, 11, 16):
            picked = (3 * np.arange(count),)
            found = batching.map_fits(mode, kernel, picked, cost=1, gather=gather, source=source)
            assert_close(found, 6.0 * np.arange(count))
    assert len(traces) == 1


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU beside the CPU")
def test_arrays_on_the_cpu_are_fitted_there():
    cpu = jax.devices("cpu")[0]
    x = jax.device_put(fit.gamma_samples(5000).astype(np.float32), cpu)
    with enter(x):
        assert backend.current() == backend.CPU
    assert ef.fit(F.gamma(), x).status.devices() == {cpu}
