from tests.families.conftest import _compile_quickly  # noqa: F401
