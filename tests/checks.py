import jax
import numpy as np


def assert_close(actual, expected, rtol=1e-9, atol=0.0):
    """Leaf by leaf; dicts are matched by key, and lists count as arrays."""
    jax.tree.map(
        lambda e, a: np.testing.assert_allclose(a, e, rtol=rtol, atol=atol),
        expected,
        actual,
        is_leaf=lambda node: isinstance(node, list),
    )


def assert_same_fit(actual, expected, rtol=1e-9):
    np.testing.assert_array_equal(actual.status, expected.status)
    for field in ("params", "stderr", "log_likelihood", "n"):
        assert_close(getattr(actual, field), getattr(expected, field), rtol)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
