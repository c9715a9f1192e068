"""The one progress bar, which appears once a call has proved long."""

import time
import warnings
from typing import Any

_QUIET = 2.0  # seconds before the bar appears


class Progress:
    """It is drawn on a terminal or in a notebook, and only if `wanted`."""

    def __init__(self, wanted: bool, title: str, unit: str) -> None:
        self.wanted, self.title, self.unit = wanted, title, unit
        self.began, self.done = time.monotonic(), 0
        self.bar: Any = None

    def update(self, more: int, note: str = "", total: int | None = None) -> None:
        self.done += more
        if self.bar is None and self.wanted and time.monotonic() - self.began > _QUIET:
            with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets text
                from tqdm.auto import tqdm

            self.bar = tqdm(
                desc=self.title,
                unit=f" {self.unit}",
                unit_scale=self.unit == "rows",
                initial=self.done,
                leave=False,
                disable=None,
            )
        if self.bar is not None:
            self.bar.total = total
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(self.done - self.bar.n)

    def restart(self) -> None:
        self.done = 0
        if self.bar is not None:
            self.bar.reset()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.began, self.bar = time.monotonic(), None
