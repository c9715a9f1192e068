"""Padding a run of rows to one of a few lengths, since each length is compiled.

The library's own copy of the rows is made with the padding behind it, so no second copy is needed.
"""

import math
from typing import Any

import numpy as np

from expfam_jax.core.batching import next_power, owned

_BRIEF = 2**20  # numbers in a job that takes a few milliseconds, however it is padded
_SKIPPED = range(2**13, 2**20)  # lengths at which kernels skip chunks, and memory is no concern
_ALIGNMENT = 64


def padded_length(length: int, numbers: int) -> int:
    """A power of 2 where that wastes little time; else one of three steps to each doubling.

    The steps lie just above the round numbers 100, 150, 200, 250, 300, 400, 500 and so on.
    """
    power = next_power(2, length)
    if numbers <= _BRIEF or length in _SKIPPED:
        return power
    step = max(power // 16, 4)
    steps = (-(-power * sixteenths // (16 * step)) * step for sixteenths in (10, 13, 16))
    return next(padded for padded in steps if padded >= length)


class _Room:
    """The owner of rows that are followed by zeros. Pages that nothing writes to cost nothing."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, length: int) -> None:
        size = math.prod(shape) * dtype.itemsize
        arena = np.zeros(size + _ALIGNMENT, np.uint8)
        begin = -arena.ctypes.data % _ALIGNMENT
        self.padded = arena[begin : begin + size].view(dtype).reshape(shape)
        self.__array_interface__ = self.padded[:, :length].__array_interface__


def owner_of(array: Any) -> Any:
    """The object whose memory a NumPy array views."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


def with_room(array: np.ndarray, dtype: np.dtype, order: Any, padded: int) -> np.ndarray:
    """`owned`, in such a way that `pad` to this length is free."""
    length = array.shape[1] if order is None else len(order)
    room = _Room((len(array), padded, *array.shape[2:]), dtype, length)
    return owned(array, dtype, order, np.asarray(room))


def _place(array: np.ndarray) -> tuple[Any, ...]:
    strides = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.ctypes.data, array.dtype, array.shape, strides


def pad(rows: Any, length: int) -> np.ndarray:
    """An array shaped (lanes, rows, ...), with zeros after its rows."""
    rows = np.asarray(rows)
    room = owner_of(rows)
    if not (
        isinstance(room, _Room)
        and room.padded.shape[1] == length
        and _place(np.asarray(room)) == _place(rows)
    ):
        room = owner_of(with_room(rows, rows.dtype, None, length))
    return room.padded
