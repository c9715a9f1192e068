"""The regressions of one call, laid out for the kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax

from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import Table
from expfam_jax.regression.block import Data, Given, Plan, model_of
from expfam_jax.regression.errors import Options
from expfam_jax.regression.formula import Coding


class Description(NamedTuple):
    """What is known of a call besides its numbers."""

    plan: Plan
    options: Options
    title: str
    arrangement: Arrangement
    names: tuple[str, ...]
    by_name: tuple[Any, ...] | None  # the columns of X, if it was a frame
    coding: Coding | None
    classes: tuple[Any, ...] | None  # of a multinomial response
    offset: str | bool  # whether one was passed, or the column that it was
    quasi: bool

    @property
    def labels(self) -> Labels:
        return self.arrangement.labels

    @property
    def has_offset(self) -> bool:
        return bool(self.offset or self.coding and self.coding.has_offset)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Each leaf leads with axes that broadcast against the batch; in `data`, less its groups."""

    data: Data
    given: Given
    about: Description = dataclasses.field(metadata={"static": True})

    @property
    def predictors(self) -> int:
        return model_of(self.given.family, self.about.plan).predictors

    def table(self, mode: Mode, batch: tuple[int, ...]) -> tuple[Table, Given]:
        arrangement, width = self.about.arrangement, len(self.about.names)
        table = arrangement.table(mode, self.data, batch, width)
        padded = arrangement.padded_length(mode, batch, width)
        return table._replace(padded=padded), flatten(mode, self.given, batch)
