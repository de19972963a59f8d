import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path):
    """Run a script as a user would, and return what it printed."""

    def run(script, *arguments, launcher=()):
        command = [sys.executable, *launcher, EXAMPLES / script, *arguments]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def lidar(monkeypatch, device):
    """The LiDAR example's command line, in this process."""
    pytest.importorskip("laspy")
    if device.type != "cpu":
        pytest.skip("the example chooses its own device, and needs the CPU as torch's default")
    monkeypatch.syspath_prepend(EXAMPLES)
    import segment_lidar

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["segment_lidar.py", *map(str, arguments)])
        segment_lidar.main()

    return run
