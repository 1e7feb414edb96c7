"""The examples run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_shows_the_ir_and_the_cuda_and_says_where_it_ran():
    run = subprocess.run([sys.executable, EXAMPLES / "logsumexp.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "T.thread_binding" in run.stdout
    assert run.stdout.count("__global__") == 1
    assert "ran on the CPU" in run.stdout or "ran on the GPU" in run.stdout
    assert "It matches NumPy" in run.stdout


def test_the_transformer_layer_matches_pytorchs():
    pytest.importorskip("torch")
    command = [sys.executable, EXAMPLES / "transformer_layer.py", "--tokens", "6", "--heads", "2"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "matches PyTorch's" in run.stdout
