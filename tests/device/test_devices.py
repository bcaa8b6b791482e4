"""The stand-in changes PyTorch for good, so `cases.py` runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("device", ["standin", "cuda"])
def test_all_cases_pass_on_a_second_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("cases.py")]
    done = subprocess.run(command, env=os.environ | {"TEST_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
