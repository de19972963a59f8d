"""The product that every dense kernel is built on, and its machine code for processors other than this one."""

import re

import numba
import numpy as np
import pytest
from llvmlite import binding
from numba.core.codegen import CPUCodeLibrary

from pointgraph.kernels.cpu import products
from pointgraph.kernels.cpu.products import LANES, multiply
from pointgraph.kernels.cpu.runtime import target
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import full, store

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@Kernel
def _multiply(left, rows, right, out, add, top):
    store(top, 0, 0, multiply(full(out, LANES, 0), left, rows, len(right), right, 3, out, add))


@pytest.mark.parametrize("add", [False, True])
def test_any_number_of_rows_and_nothing_beyond_them(add):
    generator = np.random.default_rng(0)
    left, right, before = (generator.integers(-9, 9, shape).astype("f4") for shape in [(27, 5), (5, 40), (27, 40)])
    for rows in range(27):
        out, expected, top = before.copy(), before.copy(), np.zeros((1, LANES), "f4")
        _multiply(left, rows, right, out, add, top)
        written = np.s_[:rows, 3 : 3 + LANES]
        expected[written] = (left @ right + add * before)[written]
        assert (out == expected).all() and (top == expected[written].max(0, initial=-np.inf)).all()


def product_loops(triple, cpu, features, registers, monkeypatch):
    """The instructions of each innermost loop of `multiply`, shaped for `registers` and compiled for `cpu`."""
    monkeypatch.setattr(target, "REGISTERS", registers)
    lanes, fresh = registers.lanes, helper(products.multiply.py_func)

    def kernel(left, right, out):
        fresh(full(out, lanes, 0), left, len(left), len(right), right, 0, out, True)

    modules, finalize = [], CPUCodeLibrary._finalize_final_module  # Afterwards, the code is tied to this processor.
    monkeypatch.setattr(
        CPUCodeLibrary, "_finalize_final_module", lambda self: modules.append(self.get_llvm_str()) or finalize(self)
    )
    numba.njit((numba.float32[:, ::1],) * 3, _nrt=False)(kernel)  # So is the code that counts references.
    module = binding.parse_assembly(modules[-1])
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    module.triple, module.data_layout = triple, str(machine.target_data)
    loops = re.findall(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?\t\S+\t.*\1)$", machine.emit_assembly(module))
    return [body for _, body in loops if re.search("fmla|vfmadd|mulps", body)]


def spills(loop):
    return re.search(r"[xyz]mm.*\(%r[sb]p\)|\(%rsp\).*[xyz]mm|\b[qds]\d+, \[(sp|x29)", loop) is not None


@pytest.mark.slow
@pytest.mark.skipif(bool(numba.config.BOUNDSCHECK), reason="the checks change the loops")
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "sums"),
    [(X86, "haswell", "+avx2,+fma", 12), (X86, "skylake-avx512", "+avx512f", 16), (ARM, "neoverse-n1", "+neon", 24)],
)
def test_the_inner_loop_fills_the_registers_without_spilling(triple, cpu, features, sums, monkeypatch):
    loops = product_loops(triple, cpu, features, target.Registers.of(triple, features), monkeypatch)
    assert max(len(re.findall("fmla|vfmadd", loop)) for loop in loops) % sums == 0
    assert not any(map(spills, loops))


@pytest.mark.slow
@pytest.mark.skipif(bool(numba.config.BOUNDSCHECK), reason="the checks change the loops")
@pytest.mark.parametrize(("triple", "cpu", "features"), [(X86, "haswell", "+avx2,+fma"), (ARM, "neoverse-n1", "+neon")])
def test_tiles_for_larger_registers_would_spill(triple, cpu, features, monkeypatch):
    assert any(map(spills, product_loops(triple, cpu, features, target.Registers(32, 16), monkeypatch)))
