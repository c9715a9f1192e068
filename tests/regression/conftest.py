from tests.compiling import _compile_quickly, _release_compiled_code  # noqa: F401
