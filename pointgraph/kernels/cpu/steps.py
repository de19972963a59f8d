"""Norms and activations on a tile: one row for each channel, with `TILE` tokens across the vector lanes.

No step reduces across lanes, so any width runs at full speed. With `learns`, a step leaves in `memo` what its gradient
needs: for all but the norm, its slope.
"""

import math
from typing import Any

from pointgraph.kernels.cpu.runtime.jit import helper
from pointgraph.kernels.cpu.runtime.simd import exp, full, load, sqrt, store, where

TILE = 32
KINDS = {name: code for code, name in enumerate(["linear", "norm", "drop", "relu", "silu", "gelu", "tanh gelu"])}
LINEAR, NORM, DROP, RELU, SILU, GELU, _ = KINDS.values()

# The normal distribution's tail is `exp(-x**2 / 2)` times this polynomial in `1 / (1 + 0.28 x)`: a least-squares fit,
# within 4e-8.
_TAIL = 0.116551605, 0.0674672296, 0.26858605, -0.236115081, 0.389050484, -0.105540252
_DENSITY = 1 / math.sqrt(2 * math.pi)
_TANH_LINEAR, _TANH_CUBIC = 4 * _DENSITY, 4 * _DENSITY * 0.044715


@helper
def _magnitude(x: Any) -> Any:
    return where(x < 0, 0 - x, x)


@helper
def _normal_gate(x: Any) -> Any:
    """The normal distribution function, and its slope."""
    t, bell = 1 / (1 + 0.28 * _magnitude(x)), exp(x * x * -0.5)
    tail = (((((_TAIL[5] * t + _TAIL[4]) * t + _TAIL[3]) * t + _TAIL[2]) * t + _TAIL[1]) * t + _TAIL[0]) * t * bell
    return where(x < 0, tail, 1 - tail), bell * _DENSITY


@helper
def _logistic_gate(x: Any, inner_slope: Any) -> Any:
    small = exp(0 - _magnitude(x))
    large = 1 / (1 + small)
    return where(x < 0, small * large, large), small * large * large * inner_slope


@helper
def activate(kind: Any, source: Any, out: Any, memo: Any, learns: Any) -> None:
    for channel in range(len(source)):
        x = load(source, channel, 0, TILE)
        if kind == RELU:
            store(out, channel, 0, where(x < 0, 0, x))
            store(memo, channel if learns else 0, 0, where(x > 0, full(source, TILE, 1), 0))
            continue
        if kind == GELU:
            gate, slope = _normal_gate(x)
        elif kind == SILU:
            gate, slope = _logistic_gate(x, 1)
        else:
            gate, slope = _logistic_gate(
                x * (_TANH_LINEAR + _TANH_CUBIC * x * x), _TANH_LINEAR + 3 * _TANH_CUBIC * x * x
            )
        store(out, channel, 0, x * gate)
        if learns:
            store(memo, channel, 0, gate + x * slope)


@helper
def drop(keep: Any, factor: Any, source: Any, out: Any, memo: Any) -> None:
    """`keep` has a row for each token, and one column or one for each channel."""
    for channel in range(len(source)):
        store(memo, channel, 0, full(source, TILE, 0))
        for token in range(len(keep)):
            memo[channel, token] = keep[token, min(channel, keep.shape[1] - 1)] * factor
    scale(source, memo, out)


@helper
def scale(source: Any, slopes: Any, out: Any) -> None:
    for channel in range(len(source)):
        store(out, channel, 0, load(source, channel, 0, TILE) * load(slopes, channel, 0, TILE))


@helper
def normalise(weight: Any, bias: Any, eps: Any, source: Any, out: Any, memo: Any) -> None:
    """Layer norm. An empty `weight` or `bias` means none. `memo` gets the plain result, then 1 / deviation."""
    width = len(source)
    anchor = load(source, 0, 0, TILE)  # Offsets from a channel sum without losing digits to a large mean.
    mean = variance = full(source, TILE, 0)
    for channel in range(width):
        mean += load(source, channel, 0, TILE) - anchor
    mean = mean / width
    for channel in range(width):
        centred = load(source, channel, 0, TILE) - anchor - mean
        variance += centred * centred
    inverse = 1 / sqrt(variance / width + eps)
    store(memo, width, 0, inverse)
    for channel in range(width):
        x = (load(source, channel, 0, TILE) - anchor - mean) * inverse
        store(memo, channel, 0, x)
        if len(weight):
            x *= weight[0, channel]
        store(out, channel, 0, x + bias[0, channel] if len(bias) else x)


@helper
def normalise_backward(weight: Any, grad: Any, memo: Any, out: Any, grad_weight: Any) -> None:
    """`grad_weight` is added to, lane by lane."""
    width = len(grad)
    mean = along = full(grad, TILE, 0)
    for channel in range(width):
        x, upstream = load(memo, channel, 0, TILE), load(grad, channel, 0, TILE)
        store(grad_weight, channel, 0, load(grad_weight, channel, 0, TILE) + upstream * x)
        if len(weight):
            upstream *= weight[0, channel]
        store(out, channel, 0, upstream)
        mean, along = mean + upstream, along + upstream * x
    mean, along, inverse = mean / width, along / width, load(memo, width, 0, TILE)
    for channel in range(width):
        store(out, channel, 0, (load(out, channel, 0, TILE) - mean - load(memo, channel, 0, TILE) * along) * inverse)
