"""Train a network through a fit: it learns features on which a few rows give a good regression.

Each task is a curve of Poisson rates, of which 20 counts are seen. The network turns an input into
four features, `ef.glm` fits every task on them, and the loss is that of its predictions of other
counts. The gradient reaches the network through the fits.
"""

import jax
import jax.numpy as jnp
import optax

import expfam_jax as ef

TASKS, SEEN, HIDDEN, FEATURES = 32, 20, 32, 4
POISSON = ef.families.poisson()


def tasks(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Inputs, counts and true rates, for waves of one frequency."""
    first, second, third = jax.random.split(key, 3)
    x = jax.random.uniform(first, (TASKS, 2 * SEEN), minval=-2, maxval=2)
    a, b = 0.7 * jax.random.normal(second, (2, TASKS, 1))
    rate = jnp.exp(2 + a * jnp.sin(2.5 * x) + b * jnp.cos(2.5 * x))
    return x, jax.random.poisson(third, rate).astype(float), rate


def features(net: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    learned = jnp.tanh(x[..., None] * net["slope"] + net["shift"]) @ net["out"]
    return jnp.concatenate([jnp.ones_like(x)[..., None], learned], -1)


def surprise(rate: jax.Array, y: jax.Array) -> jax.Array:
    return -POISSON.log_prob(jnp.log(rate), y)


def loss(net: dict[str, jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    X = features(net, x)
    fit = ef.glm(POISSON, X[:, :SEEN], y[:, :SEEN], l2=0.1)
    by_task = surprise(fit.predict(X[:, SEEN:]), y[:, SEEN:]).mean(1)
    return by_task.mean(where=fit.converged)


def train(steps: int = 200) -> tuple[float, float, float]:
    """The loss at the start and at the end, and that of the true rates."""
    keys = jax.random.split(jax.random.key(0), 4)
    net = {
        "slope": jax.random.normal(keys[0], (HIDDEN,)),
        "shift": jax.random.normal(keys[1], (HIDDEN,)),
        "out": jax.random.normal(keys[2], (HIDDEN, FEATURES - 1)) / HIDDEN**0.5,
    }
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.02))

    @jax.jit
    def step(net: dict, state: optax.OptState, key: jax.Array) -> tuple:
        x, y, rate = tasks(key)
        value, gradient = jax.value_and_grad(loss)(net, x, y)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(net, updates), state, value, surprise(rate, y).mean()

    state, losses = optimizer.init(net), []
    for key in jax.random.split(keys[3], steps):
        net, state, *both = step(net, state, key)
        losses.append(both)
    ours, best = jnp.array(losses).T
    return float(ours[0]), float(ours[-20:].mean()), float(best[-20:].mean())


if __name__ == "__main__":
    print(
        "Loss for each new count: {:.2f} at first, {:.2f} once trained, {:.2f} at best".format(
            *train()
        )
    )
