"""Several devices and several processes. Both must be set up before JAX starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, **variables):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"} | variables
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def test_four_devices(request, tmp_path):
    every = ["--every-family"] * request.config.getoption("--every-family")
    [output] = finish(
        start(
            *("-m", "pytest", "-q", "tests/scale/on_four_devices.py", *every),
            JAX_NUM_CPU_DEVICES="4",
            JAX_ENABLE_COMPILATION_CACHE="0",
            XLA_DUMP=str(tmp_path),
            XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
        )
    )
    assert " passed" in output


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ranks = (start("-m", "tests.scale.one_of_two_processes", port, rank) for rank in "01")
    assert all("agreed" in output for output in finish(*ranks))
