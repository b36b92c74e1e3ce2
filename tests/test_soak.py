"""The short form of `make soak`: each fault once or twice."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_soak(model_file):
    command = [sys.executable, "-m", "soak", "--minutes", "0.5", "--model", model_file]
    subprocess.run(command, cwd=Path(__file__).parent, timeout=900, check=True)
