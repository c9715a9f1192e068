import jax
import jax.numpy as jnp
from jax import lax

from expfam_jax.numerics.loops import anywhere, through_loops
from tests.checks import assert_close


def power(base, times):
    def step(state):
        return state[0] + 1, jnp.where(state[0] < times, state[1] * base, state[1])

    return through_loops(
        lambda: lax.while_loop(lambda s: anywhere(s[0] < times), step, (0, 1.0))[1]
    )


def test_reverse_derivatives_of_any_order_pass_through_a_loop():
    third = jax.grad(jax.grad(jax.grad(power)))
    assert_close(jax.jit(jax.vmap(third, (None, 0)))(2.0, jnp.array([2, 3, 5])), [0, 6, 240], 1e-6)


def test_a_branch_stays_a_branch_under_nested_vmaps():
    def choose(x):
        return lax.cond(anywhere(x > 5), lambda: -x, lambda: x)

    both = jax.vmap(jax.vmap(choose))
    assert_close(both(jnp.array([[1, 2], [3, 4]])), [[1, 2], [3, 4]])
    assert_close(both(jnp.array([[1, 2], [3, 6]])), [[-1, -2], [-3, -6]])
