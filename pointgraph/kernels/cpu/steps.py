"""Norms, activations and dropout on a tile, in place: a row for each channel, and `TILE` tokens across the lanes.

No step reduces across lanes, so any width runs at full speed.
"""

import math

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import helper
from pointgraph.kernels.cpu.runtime.simd import Lanes, exp, full, load, sqrt, store, uniform, where

TILE = 32
ACTIVATIONS = {name: code for code, name in enumerate(["identity", "relu", "silu", "gelu", "tanh gelu"])}
IDENTITY, RELU, SILU, GELU, _ = ACTIVATIONS.values()

# The normal distribution's tail is `exp(-x**2 / 2)` times this polynomial in `1 / (1 + 0.28 x)`: a least-squares fit,
# within 4e-8.
_TAIL = 0.116551605, 0.0674672296, 0.26858605, -0.236115081, 0.389050484, -0.105540252
_DENSITY = 1 / math.sqrt(2 * math.pi)
_TANH_LINEAR, _TANH_CUBIC = 4 * _DENSITY, 4 * _DENSITY * 0.044715


@helper
def _magnitude(x: Lanes) -> Lanes:
    return where(x < 0, 0 - x, x)


@helper
def _normal_gate(x: Lanes) -> tuple[Lanes, Lanes]:
    """The normal distribution function, and its slope."""
    t, bell = 1 / (1 + 0.28 * _magnitude(x)), exp(x * x * -0.5)
    tail = (((((_TAIL[5] * t + _TAIL[4]) * t + _TAIL[3]) * t + _TAIL[2]) * t + _TAIL[1]) * t + _TAIL[0]) * t * bell
    return where(x < 0, tail, 1 - tail), bell * _DENSITY


@helper
def _logistic_gate(x: Lanes, inner_slope: Lanes | int) -> tuple[Lanes, Lanes]:
    small = exp(0 - _magnitude(x))
    large = 1 / (1 + small)
    return where(x < 0, small * large, large), small * large * large * inner_slope


@helper
def activate(kind: int, tile: ndarray, slopes: ndarray) -> None:
    """`slopes` gets the derivatives, if it has rows."""
    ones = full(tile, TILE, 1)
    for channel in range(len(tile)):
        x = load(tile, channel, 0, TILE)
        if kind == GELU:
            gate, slope = _normal_gate(x)
        elif kind == SILU:
            gate, slope = _logistic_gate(x, 1)
        elif kind <= RELU:
            store(tile, channel, 0, where(x < 0, 0, x) if kind == RELU else x)
            if len(slopes):
                store(slopes, channel, 0, where(x > 0, ones, 0) if kind == RELU else ones)
            continue
        else:
            inner, inner_slope = x * (_TANH_LINEAR + _TANH_CUBIC * x * x), _TANH_LINEAR + 3 * _TANH_CUBIC * x * x
            gate, slope = _logistic_gate(inner, inner_slope)
        store(tile, channel, 0, x * gate)
        if len(slopes):
            store(slopes, channel, 0, gate + x * slope)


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
def normalise(weight: ndarray, bias: ndarray, eps: float, tile: ndarray, unit: ndarray) -> None:
    """Layer norm. An empty `weight` or `bias` means none. `unit` gets the plain result, then 1 / deviation."""
    width = len(tile)
    anchor = load(tile, 0, 0, TILE)  # Offsets from a channel sum without losing digits to a large mean.
    mean = variance = full(tile, TILE, 0)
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
def normalise_backward(weight: ndarray, grad: ndarray, unit: ndarray, grad_weight: ndarray) -> None:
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
    mean, along, inverse = mean / width, along / width, load(unit, width, 0, TILE)
    for channel in range(width):
        store(grad, channel, 0, (load(grad, channel, 0, TILE) - mean - load(unit, channel, 0, TILE) * along) * inverse)
