"""The Triton kernels, in Triton's interpreter and through its compiler. Neither needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transforms.oracle import photos
from transforms.test_agreement import draw_both_sides_of_each_coin

from squall import transforms
from squall.transforms import fused

triton = pytest.importorskip("triton")
FUSED = ["seam_carve", "chambolle", "median", "mean", "bilateral"]
TYPES = {torch.float32: "*fp32", torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}


def gradient(name, images, params):
    points = images.clone().requires_grad_()
    weights = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(transforms.get(name).apply(points, params), points, weights)[0]


def test_in_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("interpreted.py"),
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", FUSED[:3])
def test_compiles_for_an_h100(name, use_tensor_forms, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    binaries = []

    def compile_only(kernel, grid, *arguments, num_warps=4, **constants):
        kinds = [TYPES[a.dtype] if torch.is_tensor(a) else "fp32" if isinstance(a, float) else "i32" for a in arguments]
        signature = dict(zip(kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        options = {"num_warps": num_warps, "enable_fp_fusion": True}
        binaries.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"])

    use_tensor_forms()
    monkeypatch.setattr(fused, "serve", lambda values, example: True)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "launch", compile_only)
    gradient(name, photos(224, 224), draw_both_sides_of_each_coin(name, (224, 224)))
    assert len(binaries) >= 2
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
