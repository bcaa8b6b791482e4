"""Two real processes on loopback. This file is also the script that they run."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import squall
from squall.runtime import files
from squall.runtime.processes import process_group
from squall.training.folder import Folder

PLAIN = {"objective": "clean", "shift": 0, "flip": False, "epochs": 2, "batch_size": 32, "device": "cpu"}


def data():
    generator = torch.Generator().manual_seed(0)
    return torch.rand(107, 1, 4, 4, generator=generator), torch.randint(3, (107,), generator=generator)


def linear():
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    nn.init.zeros_(net[1].weight), nn.init.zeros_(net[1].bias)
    return net


def work(out):
    Folder.draw = lambda *_: None
    squall.train(linear(), data(), out=out / "plain", validation=0.1, **PLAIN)

    # Each process brings its own random weights, and notes the first noise that it draws in training.
    rank, drawn = os.environ["RANK"], []
    torch.manual_seed(int(rank))
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    net[1].register_forward_pre_hook(lambda layer, _: drawn.append(layer.weight.detach()) if layer.training else None)
    settings = PLAIN | {"objective": "iaat", "noise": "weights", "steps": 2, "fixed_eps_until": 0}
    unbroken = squall.train(net, data(), out=out / "unbroken", **settings)
    files.write_tensors(out / f"rank{rank}.safetensors", unbroken.state_dict() | {"drawn": drawn[0]})

    commit = Folder.commit
    Folder.commit = lambda self: commit(self) or sys.exit()
    with suppress(SystemExit):
        squall.train(net, data(), out=out / "broken", **settings)
    Folder.commit = commit
    squall.train(net, data(), out=out / "broken", **settings)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("team")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*launch, f"--master-port={port}", __file__, out], check=True, timeout=240, env=os.environ | loopback
    )
    return out


def test_two_processes_take_the_steps_that_one_would_and_count_each_held_out_image_once(out):
    rows = []
    alone = squall.train(linear(), data(), validation=0.1, progress=lambda p: rows.append(p.history), **PLAIN)
    torch.testing.assert_close(squall.load(out / "plain", linear()).state_dict(), alone.state_dict())
    assert f'"clean": {rows[-1][-1]["clean"]}' in (out / "plain" / "metrics.jsonl").read_text().splitlines()[-1]


def test_each_process_draws_its_own_noise_and_all_end_with_one_model(out):
    first, second = (files.read_tensors(out / f"rank{rank}.safetensors") for rank in (0, 1))
    assert not torch.equal(first.pop("drawn"), second.pop("drawn"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_group_resumes_to_the_same_bits_with_every_processs_radii(out):
    unbroken, broken = (files.read_tensors(out / name / "state.safetensors") for name in ("unbroken", "broken"))
    del unbroken["notes"], broken["notes"]
    torch.testing.assert_close(unbroken, broken, rtol=0, atol=0)
    assert (unbroken["objective/radii"] != 8 / 255).float().mean() > 0.9


if __name__ == "__main__":
    with process_group("cpu"):
        work(Path(sys.argv[1]))
