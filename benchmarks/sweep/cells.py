"""What one row of the sweep is, and how it is timed."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl

from benchmarks.harness import best_times

Size = Literal["tiny", "many", "large"]
Interface = Literal["NumPy", "JAX", "pandas", "Polars", "groups"]
SIZES: tuple[Size, ...] = get_args(Size)
INTERFACES: tuple[Interface, ...] = get_args(Interface)


class Peer(NamedTuple):
    name: str
    call: Callable[[], Any]
    share: float = 1  # a slow loop does only the first fits, and its time is scaled up


class Sides(NamedTuple):
    """One job. Each side returns an array that leads with the fits, or a tuple that starts so."""

    ours: Mapping[Interface, Callable[[], Any]]  # without those that the call does not have
    peers: list[Peer]
    rtol: float | None = 1e-6  # None where the sides draw or start differently


class Call(NamedTuple):
    name: str
    prepare: Callable[[Size], Sides | None]  # None where the size means nothing


class Row(NamedTuple):
    """Times are in seconds."""

    call: str
    size: Size
    first: dict[Interface, float]
    warm: dict[Interface, float]
    peer: str | None
    peer_time: float | None


def samples(x: np.ndarray, interface: Interface) -> dict[str, Any]:
    """Samples shaped (fits, rows) as the arguments `x` and `groups`. One fit is unbatched."""
    if interface == "groups":
        order = np.random.default_rng(1).permutation(x.size)
        return {"x": x.ravel()[order], "groups": np.arange(len(x)).repeat(x.shape[1])[order]}
    if len(x) == 1:
        holders = {
            "NumPy": np.asarray,
            "JAX": jnp.asarray,
            "pandas": pd.Series,
            "Polars": pl.Series,
        }
        return {"x": holders[interface](x[0])}
    if interface in ("pandas", "Polars"):
        return {"x": (pd.DataFrame if interface == "pandas" else pl.DataFrame)(x.T)}
    return {"x": x if interface == "NumPy" else jnp.asarray(x)}


def _once(call: Callable[[], Any]) -> tuple[float, np.ndarray | None]:
    start = time.perf_counter()
    found = jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    return seconds, found[0] if isinstance(found, tuple) else found


def measure(call: Call, size: Size) -> Row | None:
    if (sides := call.prepare(size)) is None:
        return None
    first = {interface: _once(side) for interface, side in sides.ours.items()}
    for peer in sides.peers:
        theirs = np.ravel(_once(peer.call)[1])
        for interface, (_, ours) in first.items() if sides.rtol else ():
            np.testing.assert_allclose(
                np.ravel(ours)[: theirs.size],
                theirs,
                rtol=sides.rtol,
                atol=sides.rtol * np.median(np.abs(theirs)),
                err_msg=f"{call.name}, {size}, {interface}, beside {peer.name}",
            )
    calls = [*sides.ours.values(), *(peer.call for peer in sides.peers)]
    times = iter(best_times(calls, rounds=2, seconds=0.02))
    warm = {interface: next(times) for interface in sides.ours}
    peers = ((next(times) / peer.share, peer.name) for peer in sides.peers)
    peer_time, peer = min(peers, default=(None, None))
    return Row(call.name, size, {k: v[0] for k, v in first.items()}, warm, peer, peer_time)
