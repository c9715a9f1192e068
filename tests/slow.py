import pytest


def needs_every_family(request, condition=True):
    """Leave a case that adds much compilation and little coverage to the long run."""
    if condition and not request.config.getoption("--every-family"):
        pytest.skip("needs --every-family")
