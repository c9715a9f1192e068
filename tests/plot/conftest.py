import matplotlib
import matplotlib.figure
import pytest

matplotlib.use("agg")


@pytest.fixture
def ax():
    """On a figure that pyplot does not know, so that a figure which it does know has leaked."""
    import matplotlib.pyplot as plt

    before = dict(matplotlib.rcParams)
    yield matplotlib.figure.Figure().add_subplot()
    assert not plt.get_fignums()
    assert dict(matplotlib.rcParams) == before
