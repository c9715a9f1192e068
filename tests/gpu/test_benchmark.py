import subprocess
import sys
from pathlib import Path

from tests.gpu.conftest import ON_GPU


def test_the_benchmark_runs_and_its_sides_agree(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # this process holds most
    command = [sys.executable, "-m", "benchmarks.gpu", "--small"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")
    for phrase in ("of the bandwidth", "plain vmap", "ours, on the CPU"):
        assert output.count(phrase) == 4
    assert ("no figure below is a GPU's" in output) != ON_GPU
