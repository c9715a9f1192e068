"""Releasing compiled programs before they crash the process.

Each program holds up to hundreds of memory maps, Linux gives a process some 65,000, and XLA does
not survive a refusal. A loop that makes a new family each time gets there within minutes.
"""

import gc
from pathlib import Path

import jax

_HELD, _ALLOWED = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_CROWDED = 0.7
_BETWEEN_COUNTS = 8  # kernels; counting the maps takes up to a tenth of a second

_new_kernels = 0


def note_new_kernel() -> None:
    global _new_kernels
    _new_kernels += 1


def release_if_crowded() -> None:
    """Clear JAX's caches if the process holds most of the maps that it may."""
    global _new_kernels
    if _new_kernels < _BETWEEN_COUNTS:
        return
    _new_kernels = 0
    try:
        held, allowed = _HELD.read_bytes().count(b"\n"), int(_ALLOWED.read_text())
    except OSError:  # other systems have no such limit
        return
    if held > _CROWDED * allowed:
        jax.clear_caches()
        gc.collect()
