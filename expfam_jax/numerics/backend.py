"""Every choice that depends on the kind of device.

A CPU wants work cut to fit a core's cache, and each step finished before the next. An accelerator
wants few, large kernels, with as much as possible fused into each.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree


class Backend(NamedTuple):
    """Sizes are counts of numbers, unless they say otherwise."""

    is_host: bool  # NumPy reads its arrays for free, and layouts are those of a core's cache
    block: int  # in a block of fits
    task: int  # that one thread takes from NumPy and hands over in one call
    threads: int | None  # that do so at once; None for one on each core
    held: int  # by one step of a family's method
    chunk: int  # in a chunk of one fit's rows, if that is more than suits a cache
    summed: int | None  # the most rows that one matrix product adds up
    lane_entries: int | None  # of the matrices of all a chain's lanes; None joins them in turn
    work_in_a_call: float  # about a second's worth of EM, after which Ctrl-C is heard
    passes_in_a_call: int  # the same, for passes so small that only their number matters

    def rows_at_once(self, in_cache: int, width: int) -> int:
        """The rows in a chunk, given how many suit a cache and the numbers that each holds."""
        return max(in_cache, 2 ** int(math.log2(max(self.chunk // max(width, 32), 1))))


CPU = Backend(
    is_host=True,
    block=2**16,  # with its temporaries, it fits a core's own cache
    task=2**21,  # more would make the copy of its data outgrow the cache
    threads=None,
    held=2**22,
    chunk=0,
    summed=None,
    lane_entries=None,
    work_in_a_call=3e8,
    passes_in_a_call=2**30,
)

ACCELERATOR = Backend(
    is_host=False,
    block=2**25,  # a pass over it takes ten times as long as launching the kernel
    task=2**23,
    threads=3,  # while one task computes, the next is sent and the last is fetched
    held=2**25,
    chunk=2**25,
    summed=2048,  # a long, thin product would keep few cores busy, and lose digits in float32
    lane_entries=2**21,
    work_in_a_call=1e11,
    passes_in_a_call=2000,
)

# Tests run an accelerator's path on a CPU `with forced(ACCELERATOR)`. Unlike a global variable,
# this context is part of the key of every jit cache.
forced = jax.make_user_context(None)


def platform() -> str:
    """That of the default device."""
    device: Any = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def of(name: str) -> Backend:
    return forced.value or (CPU if name == "cpu" else ACCELERATOR)


def current() -> Backend:
    return of(platform())


def inherited(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, which would not see this one's dtype, device or back end."""
    x64 = jnp.result_type(float).itemsize == 8
    device, backend = jax.default_device.value, forced.value

    def run(*arguments: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(jax.enable_x64(x64))
            if device is not None:
                stack.enter_context(jax.default_device(device))
            if backend is not None:
                stack.enter_context(forced(backend))
            return function(*arguments)

    return run


@contextmanager
def full_precision() -> Iterator[None]:
    """A GPU would otherwise round the factors of a float32 product to ten bits.

    A derivative rule needs its own, since it may be traced after the call that it belongs to.
    """
    with jax.default_matmul_precision("highest"):
        yield


def unfused(tree: PyTree) -> PyTree:
    """Values that a CPU should finish before it goes on. A GPU would store and load them."""
    return lax.optimization_barrier(tree) if current().is_host else tree


def _lapack(in_turn: Callable[..., PyTree], at_once: Callable[..., PyTree], *given: Any) -> PyTree:
    """One of two ways to factor a batch of matrices.

    On a CPU a batched call waits for XLA's pool of threads from inside it, and several can
    deadlock. A trace cannot tell where it will run, so an accelerator's keeps both ways.
    """
    if current().is_host:
        return in_turn(*given)
    return lax.platform_dependent(*given, cpu=in_turn, default=at_once)


def map_lapack(function: Callable[[Any], PyTree], batch: PyTree) -> PyTree:
    """`lax.map`, for a function that calls LAPACK."""
    return _lapack(lambda given: lax.map(function, given), jax.vmap(function), batch)


def calls_lapack(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A function of one matrix, made safe for `vmap`. It then has no reverse derivative."""
    in_turn = jax.custom_batching.sequential_vmap(function)

    def call(*given: Any) -> PyTree:
        return _lapack(in_turn, function, *given)

    return call
