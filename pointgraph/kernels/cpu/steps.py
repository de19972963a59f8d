"""Norms, activations and dropout on a tile, in place: a row for each channel, and `TILE` tokens across the lanes.

No step reduces across lanes, so any width runs at full speed.
"""

import math

import numpy as np
from numba import carray
from numpy import ndarray

from pointgraph.kernels.cpu.products import LANES
from pointgraph.kernels.cpu.runtime.jit import helper
from pointgraph.kernels.cpu.runtime.simd import (
    LOG2_E,
    Lanes,
    exp2,
    full,
    load,
    magnitude,
    pointer,
    polynomial,
    sqrt,
    squared,
    store,
    uniform,
    where,
)

TILE = 32
ACTIVATIONS = {name: code for code, name in enumerate(["identity", "relu", "silu", "gelu", "tanh gelu"])}
IDENTITY, RELU, SILU, GELU, _ = ACTIVATIONS.values()

# Fits on 0 <= x <= 6, with no division and no exponential. The normal distribution's tail is the eighth power of the
# first polynomial, and GELU's slope at -x is the tail times the second. In float32 they leave GELU within 1.1e-7.
_TAIL_ROOT = (
    0.917004049,
    -0.0914578512,
    -0.0319262557,
    -0.000675422081,
    0.00150785467,
    3.23187087e-05,
    -5.96294885e-05,
    7.37530581e-06,
    -2.88879647e-07,
)
_SLOPE_BY_TAIL = (
    1.00000012,
    -0.797893465,
    -0.636514068,
    -0.109471403,
    0.020117797,
    -0.000954702962,
    -0.000544529525,
    0.000135922703,
    -1.05322388e-05,
)
_TAIL_END = 6
_DENSITY = 1 / math.sqrt(2 * math.pi)
_TANH_LINEAR, _TANH_CUBIC = 4 * _DENSITY, 4 * _DENSITY * 0.044715


@helper
def _gelu(x: Lanes) -> tuple[Lanes, Lanes]:
    """The value and the slope."""
    distance = where(magnitude(x) > _TAIL_END, _TAIL_END, magnitude(x))
    tail = squared(squared(squared(polynomial(distance, _TAIL_ROOT))))
    slope = tail * polynomial(distance, _SLOPE_BY_TAIL)
    return where(x < 0, 0, x) - distance * tail, where(x < 0, slope, 1 - slope)


@helper
def _gated(x: Lanes, inner: Lanes, inner_slope: Lanes | int) -> tuple[Lanes, Lanes]:
    """`x * sigmoid(inner)`, and its slope."""
    small = exp2(magnitude(inner) * -LOG2_E)
    large = 1 / (1 + small)
    gate = where(inner < 0, small * large, large)
    return x * gate, gate + x * (small * large * large * inner_slope)


@helper
def _in_registers(tile: ndarray) -> ndarray:
    """A view with `LANES` columns, for steps whose values would not fit in the registers for a whole row."""
    return carray(pointer(tile.ctypes.data, np.float32(0)), (tile.size // LANES, LANES))


@helper
def activate(kind: int, tile: ndarray, slopes: ndarray) -> None:
    """`slopes` gets the derivatives, if it has rows."""
    values, derivatives = _in_registers(tile), _in_registers(slopes)
    ones = full(tile, LANES, 1)
    if kind == GELU and not len(slopes):  # The usual case has a loop of its own, which keeps its constants at hand.
        for place in range(len(values)):
            store(values, place, 0, _gelu(load(values, place, 0, LANES))[0])
        return
    for place in range(len(values)):
        x = load(values, place, 0, LANES)
        if kind == GELU:
            value, slope = _gelu(x)
        elif kind == IDENTITY:
            value, slope = x, ones
        elif kind == RELU:
            value, slope = where(x < 0, 0, x), where(x > 0, ones, 0)
        elif kind == SILU:
            value, slope = _gated(x, x, 1)
        else:
            inner, inner_slope = x * (_TANH_LINEAR + _TANH_CUBIC * x * x), _TANH_LINEAR + 3 * _TANH_CUBIC * x * x
            value, slope = _gated(x, inner, inner_slope)
        store(values, place, 0, value)
        if len(slopes):
            store(derivatives, place, 0, slope)


@helper
def _across_lanes(values: ndarray) -> Lanes:
    """A value for each token, then zeros."""
    padded = np.zeros((1, TILE), values.dtype)
    for token in range(len(values)):
        padded[0, token] = values[token]
    return load(padded, 0, 0, TILE)


@helper
def drop(token_seeds: ndarray, channel_seeds: ndarray, p: float, tile: ndarray) -> None:
    """The same cells as `seeded_dropout` drops."""
    seeds, kept = _across_lanes(token_seeds), full(tile, TILE, 1 / (1 - p) if p < 1 else 0.0)
    for channel in range(len(tile)):
        factors = where(uniform(seeds, channel_seeds[channel], kept) < np.float32(p), 0, kept)
        store(tile, channel, 0, load(tile, channel, 0, TILE) * factors)


@helper
def scale_tokens(factors: ndarray, tile: ndarray) -> None:
    lanes = _across_lanes(factors)
    for channel in range(len(tile)):
        store(tile, channel, 0, load(tile, channel, 0, TILE) * lanes)


@helper
def scale(tile: ndarray, factors: ndarray) -> None:
    for channel in range(len(tile)):
        store(tile, channel, 0, load(tile, channel, 0, TILE) * load(factors, channel, 0, TILE))


@helper
def normalise(weight: ndarray, bias: ndarray, eps: float, centres: bool, tile: ndarray, unit: ndarray) -> None:
    """Layer or RMS norm. An empty `weight` or `bias` means none. `unit` gets the plain result, then 1 / deviation."""
    width = len(tile)
    anchor = mean = variance = full(tile, TILE, 0)
    if centres:
        anchor = load(tile, 0, 0, TILE)  # Offsets from a channel sum without losing digits to a large mean.
        for channel in range(width):
            mean += load(tile, channel, 0, TILE) - anchor
        mean = mean / width
    for channel in range(width):
        centred = load(tile, channel, 0, TILE) - anchor - mean
        variance += centred * centred
    inverse = 1 / sqrt(variance / width + eps)
    store(unit, width, 0, inverse)
    for channel in range(width):
        x = (load(tile, channel, 0, TILE) - anchor - mean) * inverse
        store(unit, channel, 0, x)
        if len(weight):
            x *= weight[0, channel]
        store(tile, channel, 0, x + bias[0, channel] if len(bias) else x)


@helper
def normalise_backward(weight: ndarray, centres: bool, grad: ndarray, unit: ndarray, grad_weight: ndarray) -> None:
    """`grad_weight` is added to, lane by lane."""
    width = len(grad)
    mean = along = full(grad, TILE, 0)
    for channel in range(width):
        x, upstream = load(unit, channel, 0, TILE), load(grad, channel, 0, TILE)
        store(grad_weight, channel, 0, load(grad_weight, channel, 0, TILE) + upstream * x)
        if len(weight):
            upstream *= weight[0, channel]
        store(grad, channel, 0, upstream)
        mean, along = mean + upstream, along + upstream * x
    mean = mean / width if centres else full(grad, TILE, 0)
    along, inverse = along / width, load(unit, width, 0, TILE)
    for channel in range(width):
        store(grad, channel, 0, (load(grad, channel, 0, TILE) - mean - load(unit, channel, 0, TILE) * along) * inverse)
