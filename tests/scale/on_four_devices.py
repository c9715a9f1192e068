"""Checks that need four devices, which a process must ask for before it starts JAX.

`test_sharding.py` runs this file. Each call is made eagerly and under `jit`; the collectives of
everything that it compiles are read from XLA's own dump.
"""

import contextlib
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import expfam_jax as ef
from tests.checks import assert_close
from tests.slow import needs_every_family

F, ROWS = ef.families, 1000  # which no statistic has as one of its axes, nor a quarter of it
AUTO, EXPLICIT = (
    jax.make_mesh((4,), ("d",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit)
)

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(ROWS), rng.normal(size=ROWS)])
Y = rng.poisson(np.where(rng.random((8, ROWS)) < 0.5, 2, 12)).astype(float)
RATES = {"rate": np.array([1.0, 9.0])}


def fit(y):
    result = ef.fit(F.gamma(), y + 1)
    return result.params["shape"], result.stderr["rate"], result.aic


def glm(y):
    result = ef.glm(F.poisson(), X, y, cov="hc1")
    return result.coef, result.stderr, result.deviance


def mixture(y):
    result = ef.em(ef.latent.mixture(F.poisson(), 2), y, init=RATES | {"weights": [0.5, 0.5]})
    return result.params["rate"], result.stderr["rate"], result.log_likelihood


def hmm(y):
    init = RATES | {"initial": [0.5, 0.5], "transition": np.full((2, 2), 0.5)}
    result = ef.em(ef.latent.hmm(F.poisson(), 2), y, init=init, lengths=[150, 100] * 4)
    return result.params["rate"], result.log_likelihood


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


@contextlib.contextmanager
def collectives():
    """The shapes that the programs compiled within this exchange between devices."""
    folder, found = Path(os.environ["XLA_DUMP"]), []
    before = set(folder.glob("*after_optimizations.txt"))
    yield found
    programs = set(folder.glob("*after_optimizations.txt")) - before
    assert programs
    pattern = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)\("
    for results in (r for program in programs for r in re.findall(pattern, program.read_text())):
        found += [[int(n) for n in s.split(",") if n] for s in re.findall(r"\[(.*?)\]", results)]


@pytest.mark.parametrize("call", [fit, glm, mixture, hmm])
@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_batch_is_fitted_where_it_lies(call, mesh, request):
    needs_every_family(request, (mesh is AUTO) == (call in (glm, hmm)) and call is not fit)
    with collectives() as exchanged:
        found = call(put(Y, mesh, "d"))
    assert_close(found, call(Y), 1e-7)
    assert all(part.sharding.spec[0] == "d" and part.sharding.mesh == mesh for part in found)
    assert all(np.prod(shape) == 1 for shape in exchanged)  # whether any fit goes on


@pytest.mark.parametrize("call", [fit, glm, mixture, hmm])
@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_rows_exchange_only_statistics(call, mesh, request):
    needs_every_family(request, (mesh is AUTO) != (call in (glm, hmm)) and call is not fit)
    with collectives() as exchanged:
        found = call(put(Y[0], mesh, "d"))
    assert_close(found, call(Y[0]), 1e-7)
    assert exchanged
    assert max(map(np.prod, exchanged)) < 50


@pytest.mark.parametrize("call", [fit, glm, mixture, hmm])
@pytest.mark.parametrize("by_rows", [False, True])
def test_inside_jit_with_gradients(call, by_rows, request):
    needs_every_family(request, call is not fit and (call, by_rows) != (mixture, True))
    y, mesh = Y[0] if by_rows else Y, AUTO if call in (fit, hmm) else EXPLICIT
    weights = np.ones(y.shape)

    def total(y):
        return call(y)[0].sum()

    with collectives() as exchanged:
        value, slopes = jax.jit(jax.value_and_grad(total))(put(y, mesh, "d"))
    expected = jax.jit(jax.value_and_grad(total))(jnp.asarray(y * weights))
    assert_close((value, slopes), expected, 1e-6, atol=1e-10)
    if not (call is glm and by_rows):  # a branch that is not taken gathers a hard fit's rows
        assert max(map(np.prod, exchanged)) < 50


def test_a_mesh_of_fits_and_rows_with_weights_and_a_failure():
    mesh, y = jax.make_mesh((2, 2), ("fits", "rows")), Y.copy()
    y[3, 900], weights = -5, (np.arange(ROWS) > 600) * 2.0
    with jax.set_mesh(mesh), pytest.warns(ef.FitWarning, match="BAD_DATA: 1, at 3"):
        result = ef.fit(F.poisson(), put(y, mesh, "fits", "rows"), weights=weights)
    assert_close(result[5].params["rate"], y[5, 601:].mean())
    assert result.to_frame()["n"][0] == weights.sum()
    with pytest.raises(ValueError, match="In row 900"):
        ef.fit(F.poisson(), put(y[3], mesh, "rows"))


def test_groups_of_a_shared_out_batch_stay_where_they_lie():
    groups = np.arange(ROWS) % 7
    with collectives() as exchanged:
        found = ef.fit(F.poisson(), put(Y, EXPLICIT, "d"), groups=groups).params
    assert_close(found, ef.fit(F.poisson(), Y, groups=groups).params)
    assert all(np.prod(shape) == 1 for shape in exchanged)


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_separated_regression_is_still_decided(by_rows, request):
    needs_every_family(request, not by_rows)
    design, y = np.column_stack([X, np.arange(ROWS) < 9]), Y[0] if by_rows else Y
    y = np.where(design[:, 2] > 0, 0, y)
    with pytest.warns(ef.FitWarning):
        found, expected = (ef.glm(F.poisson(), design, a) for a in (put(y, EXPLICIT, "d"), y))
    assert_close((found.coef, found.deviance), (expected.coef, expected.deviance), 1e-7)
    assert_close(found.predict(design[:16]), expected.predict(design[:16]), 1e-7)


def test_restarts_see_only_a_sample_and_a_sequence_may_cross_devices(request):
    needs_every_family(request)
    y = rng.poisson(np.where(rng.random(40_000) < 0.3, 2, 12)).astype(float)
    for model in (ef.latent.mixture(F.poisson(), 2), ef.latent.hmm(F.poisson(), 2)):
        with collectives() as exchanged:
            found = ef.em(model, put(y, AUTO, "d"))
        assert_close(found.log_likelihood, ef.em(model, y).log_likelihood, 1e-10)
        assert model.has_sequences or max(map(np.prod, exchanged)) <= 4096
