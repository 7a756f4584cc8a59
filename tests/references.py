"""Slow float64 reference implementations, which share no code with the package."""

import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)


def multiply_quaternions(p, q):
    """The Hamilton product in its scalar and vector form."""
    p, q = np.broadcast_arrays(np.asarray(p, float), np.asarray(q, float))
    s, u, t, v = p[..., :1], p[..., 1:], q[..., :1], q[..., 1:]
    scalar = s * t - (u * v).sum(-1, keepdims=True)
    return np.concatenate([scalar, s * v + t * u + np.cross(u, v)], -1)


def dense(x, kernel):
    quaternions = x.reshape(*x.shape[:-1], -1, 1, 4)
    return (
        multiply_quaternions(np.moveaxis(kernel, 0, -1), quaternions)
        .sum(-3)
        .reshape(*x.shape[:-1], -1)
    )


def _iterate_taps(x, window, strides=1, padding="SAME", dilation=1, input_dilation=1):
    """Yields each tap, the index of the input that each output reads, and whether it is valid."""
    rank = len(window)
    strides, dilation, input_dilation = (
        np.broadcast_to(v, rank) for v in (strides, dilation, input_dilation)
    )
    size = (np.array(x.shape[1:-1]) - 1) * input_dilation + 1
    effective_size = (np.array(window) - 1) * dilation + 1
    if padding == "SAME":
        total = np.maximum(
            (np.ceil(size / strides).astype(int) - 1) * strides + effective_size - size, 0
        )
        padding = np.stack([total // 2, total - total // 2], 1)
    else:
        padding = np.broadcast_to(0 if padding == "VALID" else padding, (rank, 2))
    outputs = np.moveaxis(
        np.indices((size + padding.sum(1) - effective_size) // strides + 1), 0, -1
    )
    for tap in np.ndindex(*window):
        position = outputs * strides + np.array(tap) * dilation - padding[:, 0]
        is_inside = (position >= 0) & (position < size)
        is_valid = (is_inside & (position % input_dilation == 0)).all(-1, keepdims=True)
        indices = np.where(is_valid, position // input_dilation, 0)
        yield tap, (slice(None), *np.moveaxis(indices, -1, 0)), is_valid


def _map_groups(function, x, kernel, groups):
    parts = zip(np.split(x, groups, -1), np.split(kernel, groups, -1), strict=True)
    return np.concatenate([function(*part) for part in parts], -1)


def conv(x, kernel, groups=1, **options):
    x, kernel = np.asarray(x, float), np.asarray(kernel, float)
    taps = _iterate_taps(x, kernel.shape[:-2], **options)
    return sum(
        _map_groups(np.matmul, x[index] * is_valid, kernel[tap], groups)
        for tap, index, is_valid in taps
    )


def conv_gradients(x, kernel, cotangent, groups=1, **options):
    """The gradients of sum(conv(x, kernel) * cotangent)."""
    x, kernel, cotangent = (np.asarray(a, float) for a in (x, kernel, cotangent))
    dx, dkernel = np.zeros_like(x), np.zeros_like(kernel)
    for tap, index, is_valid in _iterate_taps(x, kernel.shape[:-2], **options):
        dy = cotangent * is_valid
        np.add.at(dx, index, _map_groups(lambda d, w: d @ w.T, dy, kernel[tap], groups))
        flat = (a.reshape(-1, a.shape[-1]) for a in (x[index], dy))
        dkernel[tap] = _map_groups(lambda v, d: v.T @ d, *flat, groups)
    return dx, dkernel


def quaternion_conv(x, kernel, groups=1, **options):
    taps = _iterate_taps(x, kernel.shape[1:-2], **options)
    return sum(
        _map_groups(dense, x[index] * is_valid, kernel[:, *tap], groups)
        for tap, index, is_valid in taps
    )


def conjugate(q):
    return np.concatenate([q[..., :1], -q[..., 1:]], -1)


def rotate(w, q):
    """w q w* / |w|^2."""
    w = np.asarray(w, float)
    return multiply_quaternions(multiply_quaternions(w, q), conjugate(w)) / (w * w).sum(
        -1, keepdims=True
    )


def rotation_dense(x, kernel, scale):
    rotated = rotate(np.moveaxis(kernel, 0, -1), x.reshape(*x.shape[:-1], -1, 1, 4))
    return (scale[..., None] * rotated).sum(-3).reshape(*x.shape[:-1], -1)


def grey_axis_dense(x, kernel):
    """The sum of w a w* / s, for w = s (cos(t / 2) + sin(t / 2) (i + j + k) / sqrt(3))."""
    scale, angle = np.asarray(kernel, float)[..., None]
    w = scale * np.concatenate([np.cos(angle / 2), *[np.sin(angle / 2) / 3**0.5] * 3], -1)
    pure = np.insert(x.reshape(*x.shape[:-1], -1, 1, 3), 0, 0, axis=-1)
    terms = multiply_quaternions(multiply_quaternions(w, pure), conjugate(w)) / scale
    return terms.sum(-3)[..., 1:].reshape(*x.shape[:-1], -1)


def phm_dense(x, kernel, rule):
    return x @ sum(np.kron(np.asarray(w, float), a) for w, a in zip(kernel, rule, strict=True))


def conv_from_dense(dense, x, *weights, rank, groups=1, **options):
    """The convolution whose every tap is a `dense` map. `weights` end in (*window, I, O)."""
    y = 0
    for tap, index, is_valid in _iterate_taps(x, weights[0].shape[-2 - rank : -2], **options):
        parts = (np.split(w[..., *tap, :, :], groups, -1) for w in weights)
        group_args = zip(
            np.split(np.asarray(x[index] * is_valid, float), groups, -1), *parts, strict=True
        )
        y += np.concatenate([dense(*part) for part in group_args], -1)
    return y


def squash(s):
    squared = np.square(s, dtype=float).sum(-1, keepdims=True)
    return squared / (1 + squared) * s / np.sqrt(squared)


def routing(u, weights, iterations, bias=None):
    """Returns the outputs, and the last couplings."""
    votes = np.einsum("ijdk,bik->bijd", np.float64(weights), np.float64(u))
    logits = np.zeros(votes.shape[:3])
    for _ in range(iterations):
        couplings = np.exp(logits) / np.exp(logits).sum(2, keepdims=True)
        v = squash((couplings[..., None] * votes).sum(1) + (0 if bias is None else bias))
        logits = logits + (votes * v[:, None]).sum(-1)
    return v, couplings


def sample_integers(seed, shape, dtype):
    """Samples values over the whole range of an integer or boolean `dtype`."""
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


class FakeTensor:
    """Mimics a PyTorch CPU parameter: NumPy rejects it if it needs gradients or is bfloat16."""

    def __init__(self, values, dtype, *, requires_grad=True):
        self.values = np.float32(values)
        self.dtype = f"torch.{dtype}"
        self.requires_grad = requires_grad

    def detach(self):
        return FakeTensor(self.values, self.dtype.removeprefix("torch."), requires_grad=False)

    def float(self):
        return FakeTensor(self.values, "float32", requires_grad=self.requires_grad)

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.dtype == "torch.bfloat16":
            raise TypeError(f"Cannot convert this {self.dtype} tensor.")
        return self.values


def attention(query, key, value, head_count, mask=True):
    """Loops over the heads of one example. A score sums Re(q k*) over a head's quaternions."""
    outputs = []
    masks = np.broadcast_to(mask, (head_count, len(query), len(key)))
    heads = (np.split(np.float64(x), head_count, -1) for x in (query, key, value))
    for q, k, v, is_visible in zip(*heads, masks, strict=True):
        products = multiply_quaternions(
            q.reshape(len(q), 1, -1, 4), conjugate(k.reshape(1, len(k), -1, 4))
        )
        weights = is_visible * np.exp(products[..., 0].sum(-1) / np.sqrt(q.shape[-1]))
        outputs.append(weights / weights.sum(1, keepdims=True) @ v)
    return np.concatenate(outputs, -1)
