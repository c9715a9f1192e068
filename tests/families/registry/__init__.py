"""Every built-in family, with a member of it and that member in SciPy."""

from tests.families.registry.scalars import SCALARS
from tests.families.registry.vectors import VECTORS

REGISTRY = SCALARS | VECTORS
