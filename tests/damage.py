"""Strategies for the fuzz tests, and ways to spoil an argument."""

import math

import torch
from hypothesis import event
from hypothesis import strategies as st

CLEAR = (ValueError, TypeError, IndexError)
seeds, sizes = st.integers(0, 2**31), st.lists(st.integers(0, 40), max_size=4)
backends = st.sampled_from(["fused", "scatter", "padded"])
DAMAGE = {
    "none": lambda t: t,
    "shorter": lambda t: t[:-1],
    "narrower": lambda t: t[..., :-1],
    "transposed": lambda t: t.transpose(0, -1),
    "extra axis": lambda t: t[None],
    "flat": lambda t: t.flatten(),
    "scalar": lambda t: t.sum(),
    "negative": lambda t: t * -1,
    "shifted": lambda t: t + 7,
    "huge": lambda t: t * 2**40 if t.dtype == torch.int64 else t,
    "nan": lambda t: t * math.nan,
    "bool": lambda t: t > 0,
    "int32": lambda t: t.int(),
    "uint8": lambda t: t.byte(),
    "float64": lambda t: t.double(),
    "complex": lambda t: t.cfloat(),
    "sparse": lambda t: t.to_sparse(),
    "list": lambda t: t.tolist(),
    "array": lambda t: t.numpy(force=True),
    "missing": lambda t: None,
    "text": lambda t: "x",
}
damages = st.sampled_from(list(DAMAGE))


def attempt(call):
    """The result, or None after an error that names an argument."""
    try:
        result = call()
    except CLEAR as error:
        assert "`" in str(error), error
        event("refused")
        return None
    event("answered")
    return result
