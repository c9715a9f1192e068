"""Run as `python -m tests.scale.one_of_two_processes PORT RANK`. Each rank has half the data."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import expfam_jax as ef
from tests.checks import assert_close

port, rank = sys.argv[1], int(sys.argv[2])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
sharding = NamedSharding(jax.make_mesh((2,), ("d",)), PartitionSpec("d"))
poisson, rng = ef.families.poisson(), np.random.default_rng(0)
X = np.column_stack([np.ones(200), rng.normal(size=200)])
y = rng.poisson(np.where(rng.random((4, 200)) < 0.5, 2, 12)).astype(float)


def shared_out(array):
    return jax.make_array_from_process_local_data(sharding, np.split(array, 2)[rank])


def own_part(array):
    [shard] = array.addressable_shards
    return np.asarray(shard.data)


y[3] = 0
with pytest.warns(ef.FitWarning, match="NO_MLE: 1, at 3"):
    by_fits = ef.fit(poisson, shared_out(y))
assert_close(own_part(by_fits.params["rate"]), np.split(y.mean(1), 2)[rank])
assert_close(ef.fit(poisson, shared_out(y[0])).params["rate"], y[0].mean())

by_rows = ef.glm(poisson, shared_out(X), shared_out(y[0]))
assert_close(by_rows.coef, ef.glm(poisson, X, y[0]).coef, 1e-8)

model, init = ef.latent.mixture(poisson, 2), {"weights": [0.5, 0.5], "rate": [1.0, 9.0]}
mixed = ef.em(model, shared_out(y[0]), init=init)
assert_close(mixed.params, ef.em(model, y[0], init=init).params, 1e-7)
print("agreed")
