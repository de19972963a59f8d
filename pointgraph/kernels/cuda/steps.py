"""The steps around a matmul, on a float32 tile of rows: norms, activations and dropout."""

import triton
import triton.language as tl

from pointgraph.kernels.cuda.tiles import dropout_factors, row_sums


@triton.jit
def vector(base, column, SIZE: tl.constexpr):
    """A bias or a norm's weight, as a row."""
    return tl.load(base + column, column < SIZE, 0).to(tl.float32)[None, :]


@triton.jit
def normalise(x, real, eps, SIZE: tl.constexpr, CENTRES: tl.constexpr):
    """The norm's plain result for whole rows that end in zeros, and 1 / deviation."""
    if CENTRES:
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < SIZE, x - row_sums(x) / SIZE, 0)
    inverse = tl.rsqrt(tl.where(real, row_sums(x * x) / SIZE + eps, 1))
    return x * inverse, inverse


@triton.jit
def normalise_backward(grad, unit, inverse, SIZE: tl.constexpr, CENTRES: tl.constexpr):
    """The gradient of the input of `normalise`, from that of its result."""
    removed = unit * row_sums(grad * unit)
    if CENTRES:
        removed += row_sums(grad)
    return (grad - removed / SIZE) * inverse


@triton.jit
def activate(x, NAME: tl.constexpr):
    """The value and the slope."""
    if NAME == "identity":
        return x, tl.full(x.shape, 1, tl.float32)
    elif NAME == "relu":
        return tl.where(x < 0, 0, x), (x > 0).to(tl.float32)
    else:
        if NAME == "gelu":  # Abramowitz and Stegun's 7.1.26 gives the tail within 1e-7.
            t, bell = 1 / (1 + 0.2316419 * tl.abs(x)), tl.exp2(x * x * -0.72134752)
            tail = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
            gate, slope = tl.where(x < 0, tail * bell, 1 - tail * bell), bell * 0.39894228
        elif NAME == "silu":
            gate = tl.sigmoid(x)
            slope = gate * (1 - gate)
        else:
            gate = tl.sigmoid(x * (1.59576912 + 0.07135482 * x * x))
            slope = gate * (1 - gate) * (1.59576912 + 0.21406445 * x * x)
        return x * gate, gate + x * slope


@triton.jit
def drop(values, seeds, p, row, count, column, SIZE: tl.constexpr):
    if seeds is not None:
        column_seeds = tl.load(seeds + count + column, column < SIZE, 0)[None, :]
        values *= dropout_factors(tl.load(seeds + row, row < count, 0), column_seeds, p)
    return values
