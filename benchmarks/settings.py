"""The instruction sets that a CPU benchmark runs under. Libraries read them at start-up, so each gets a process."""

import os
import subprocess
import sys

import torch

_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+popcnt,+movbe,+sse4.2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_PROBE = """
import torch
from pointgraph.kernels.cpu.runtime.target import REGISTERS
print(f"Numba has {REGISTERS.floats} floats, and ATen {torch.backends.cpu.get_cpu_capability()}.")
square = torch.randn(256, 256)
square @ square, torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")
"""


def environments() -> dict[str, dict[str, str]]:
    """Native, and AVX2 alone where the processor has more than that."""
    native = dict(os.environ)
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return {"native": native}
    limited = native | _AVX2
    _check_limited(limited)
    return {"native": native, "AVX2": limited}


def _check_limited(environment: dict[str, str]) -> None:
    verbose = environment | {"MKL_VERBOSE": "1", "ONEDNN_VERBOSE": "1"}
    said = subprocess.check_output([sys.executable, "-c", _PROBE], env=verbose, text=True)
    expected = "Numba has 8 floats, and ATen AVX2.", "isa:Intel AVX2", "MKL_VERBOSE"
    if not all(words in said for words in expected) or "AVX-512" in said:
        raise SystemExit(f"the limit to AVX2 did not take effect:\n{said}")
