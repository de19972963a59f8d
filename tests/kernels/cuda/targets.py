"""Compiling for a GPU that is not there, and reading what came out."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

MOST_SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 65536, "gfx1100": 65536}


def use_driver(monkeypatch, target):
    """Give Triton a driver for `target` that runs nothing. Its `launches` lists what it was asked to run."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("interpreted kernels cannot be compiled")
    import triton
    from triton.backends.compiler import GPUTarget

    from pointgraph.kernels.cuda import convolution, group_attention, projection

    is_amd = target.startswith("gfx")
    gpu = (
        GPUTarget("hip", target, 64 if target == "gfx942" else 32) if is_amd else GPUTarget("cuda", int(target[3:]), 32)
    )

    def launcher(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        call = SimpleNamespace(grid=(x, y, z), stream=stream, code=(function, metadata), arguments=arguments)
        driver.launches.append(call)

    driver = SimpleNamespace(
        launches=[],
        stream=0,
        get_current_target=lambda: gpu,
        get_current_device=lambda: target,  # Compiled kernels are kept for each device.
        get_current_stream=lambda device: driver.stream,
        launcher_cls=lambda source, metadata: launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": MOST_SHARED_BYTES[target]},
            load_binary=lambda name, code, shared, device: (object(), object(), 0, 0, 1024),
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.version, "hip", "7.0" if is_amd else None)
    monkeypatch.setattr("pointgraph.kernels.cuda.launch._kept", {})
    shapes = (convolution, "_output_shape"), (convolution, "_gradient_shape"), (group_attention, "_shape")
    for module, name in *shapes, (projection, "_fit_shape"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)  # Their caches assume one vendor.
    return driver


def _dump(compiled, option):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def spilled_bytes(compiled):
    """Of each thread, on one of NVIDIA's GPUs."""
    return int(re.findall(r"STACK:(\d+)", _dump(compiled, "-res-usage"))[0])


def first_loop_with_exponentials(compiled):
    """How often each of NVIDIA's machine instructions occurs in it."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?([\w.]+)(.*?);", _dump(compiled, "-sass"))
    code = [(int(address, 16), name, operands) for address, name, operands in lines]
    for end, name, operands in code:
        if name.startswith("BRA") and "0x" in operands:
            start = int(re.findall(r"0x([0-9a-f]+)", operands)[-1], 16)
            loop = Counter(name for address, name, _ in code if start <= address <= end)
            if loop["MUFU.EX2"]:
                return loop
    raise AssertionError("no loop holds an exponential")
