"""The classifier `equivariant_cnn` in PyTorch, in training mode, on its Flax parameters.

Features are scalar parts (batch, n, length) and vector parts (batch, 3, n, length).
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

type Params = Mapping[str, Tensor]
type Features = tuple[Tensor, Tensor]


def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """Applies a (size, in, out) kernel at stride 2, with Flax's padding for an even length."""
    padding = len(kernel) - 2
    x = functional.pad(x, (padding // 2, padding - padding // 2))
    return functional.conv1d(x, kernel.permute(2, 1, 0), stride=2)


def _normalize(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return functional.batch_norm(x, None, None, scale, bias, training=True)


def _compute_vector_factors(vectors: Tensor) -> Tensor:
    return (vectors.square().mean((0, 1, 3)) + 1e-5).rsqrt()


def _concatenate_invariants(scalars: Tensor, squared_norms: Tensor) -> Tensor:
    return torch.cat([scalars, squared_norms.sqrt()], 1)


def _apply_dense(params: Params, layer: str, scalars: Tensor, vectors: Tensor) -> Features:
    kernel, bias = params[f"{layer}/kernel"], params[f"{layer}/bias"]
    return kernel[0].T @ scalars + bias[:, None], kernel[1].T @ vectors


def _apply_conv_and_norm(params: Params, index: int, scalars: Tensor, vectors: Tensor) -> Features:
    kernel = params[f"EquivariantConv_{index}/kernel"]
    scale, bias = (params[f"EquivariantBatchNorm_{index + 1}/{n}"] for n in ("scale", "bias"))
    scalars = _normalize(_convolve(scalars, kernel[0]), scale[0], bias)
    vectors = _convolve(vectors.flatten(0, 1), kernel[1]).unflatten(0, (-1, 3))
    return scalars, vectors * (scale[1] * _compute_vector_factors(vectors))[:, None]


def _multiply_features(left: Features, right: Features) -> Features:
    (s, v), (t, w) = left, right
    return s * t - (v * w).sum(1), s[:, None] * w + t[:, None] * v + torch.linalg.cross(v, w, dim=1)


def _apply_gate(params: Params, layer: str, scalars: Tensor, vectors: Tensor) -> Features:
    squares = vectors.square().sum(1)
    logits = params[f"{layer}/kernel"].T @ _concatenate_invariants(scalars, squares)
    logits = logits + params[f"{layer}/bias"][:, None]
    return logits.relu(), vectors * (logits.sigmoid() * (1 + squares).rsqrt())[:, None]


def _encode_signal(signals: Tensor) -> tuple[Features, Features]:
    """Returns the sequence, and the normalized summary."""
    vectors = signals.unflatten(2, (-1, 3)).permute(0, 3, 2, 1).contiguous()
    mean = vectors.mean(3, keepdim=True)
    sequence = torch.cat([vectors - mean, vectors.diff(prepend=vectors[..., :1])], 2)
    mean_squares, sequence_squares = (
        x.square().sum(1).mean(2, keepdim=True) + 1e-6 for x in (mean, sequence)
    )
    sequence = sequence * sequence_squares.rsqrt()[:, None]
    amplitudes = torch.cat([mean_squares, sequence_squares], 1).log() / 2
    directions = functional.pad(mean * mean_squares.rsqrt()[:, None], (0, 0, 0, sequence.shape[2]))
    summary = _normalize(amplitudes), directions * _compute_vector_factors(directions)[:, None]
    return (sequence.square().sum(1).sqrt(), sequence), summary


def compute_loss(params: Params, signals: Tensor, labels: Tensor) -> Tensor:
    """Returns the mean cross-entropy for `signals` of shape (batch, length, 3n)."""

    def normalize(x: Tensor, index: int) -> Tensor:
        return _normalize(x, params[f"BatchNorm_{index}/scale"], params[f"BatchNorm_{index}/bias"])

    features, summary = _encode_signal(signals)
    features = _apply_conv_and_norm(params, 0, *features)
    features = _multiply_features(features, _apply_dense(params, "EquivariantDense_0", *summary))
    for index in (1, 2):
        features = _apply_gate(params, f"EquivariantGate_{index - 1}", *features)
        features = _apply_conv_and_norm(params, index, *features)
        factors = _apply_dense(params, f"HamiltonProduct_{index}", *features)
        features = _multiply_features(features, factors)
    x = normalize(_concatenate_invariants(features[0], features[1].square().sum(1)), 0)
    x = _convolve(x, params["Conv_0/kernel"]) + params["Dense_0/kernel"].T @ summary[0]
    x = _convolve(normalize(x, 1).relu(), params["Conv_1/kernel"])
    logits = normalize(x, 2).relu().mean(2) @ params["head/kernel"] + params["head/bias"]
    return functional.cross_entropy(logits, labels)
