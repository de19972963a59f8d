"""The processor that Numba compiles for, and the tile shapes that fit its vector registers.

It need not be the one that torch detects: `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another.
"""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Registers(NamedTuple):
    """A processor's vector registers."""

    number: int
    floats: int
    """The float32 values in one."""

    @classmethod
    def of(cls, triple: str, features: str) -> "Registers":
        """Given LLVM's description of a processor. An unknown one counts as SSE, which is the smallest."""
        enabled = features.split(",")
        if "+avx512f" in enabled:
            return cls(32, 16)
        if "+avx" in enabled or "+avx2" in enabled:
            return cls(16, 8)
        return cls(32 if triple.startswith(("aarch64", "arm64")) else 16, 4)

    @property
    def lanes(self) -> int:
        """The floats across a product's tile: two registers, so that a broadcast serves twice, or four of NEON's."""
        return max(2 * self.floats, self.number // 2)

    def product_rows(self, row_bytes: int) -> int:
        """How many rows of sums fit beside one row of the right factor and two broadcast values."""
        per_row = -(-row_bytes // (4 * self.floats))
        return max((self.number - 2) // per_row - 1, 1)


DESCRIPTION: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
"""LLVM's triple, processor name and features."""
REGISTERS = Registers.of(DESCRIPTION[0], DESCRIPTION[2])
