from tests.compiling import _compile_quickly  # noqa: F401
