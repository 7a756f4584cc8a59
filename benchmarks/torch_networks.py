"""Optimized PyTorch baselines of the quaternion CNN and CapsNet, with Flax's parameter shapes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import torch_classics, torch_signals
from benchmarks.torch_quaternions import expand_kernel, quaternion_dense

WIDTHS = (4, 64, 128, 256, 512)


class QCNN(nn.Module):
    """The deep QCNN, by block matrices in channels-last layout, with its published recipe."""

    image_shape = (32, 32, 3)

    def __init__(self) -> None:
        super().__init__()
        shapes = {f"conv{n}": (4, 3, 3, WIDTHS[n] // 4, WIDTHS[n + 1] // 4) for n in range(4)}
        shapes |= {"dense0": (4, 3200, 128), "head": (512, 10)}
        widths = dict(zip(shapes, (*WIDTHS[1:], 512, 10), strict=True))
        self.kernel = nn.ParameterDict(
            {n: torch.randn(shape) * 0.02 for n, shape in shapes.items()}
        )
        self.bias = nn.ParameterDict({n: torch.zeros(width) for n, width in widths.items()})

    def forward(self, images: Tensor) -> Tensor:
        x = functional.pad(images, (0, 1)).permute(0, 3, 1, 2)
        for n in range(4):
            x = functional.conv2d(x, expand_kernel(self.kernel[f"conv{n}"]), self.bias[f"conv{n}"])
            if n % 2:
                x = functional.dropout(functional.max_pool2d(x, 2).relu(), 0.25, self.training)
            else:
                x = x.relu_()
        x = (
            quaternion_dense(x.permute(0, 2, 3, 1).flatten(1), self.kernel["dense0"])
            + self.bias["dense0"]
        )
        x = functional.dropout(x.relu(), 0.5, self.training)
        return x @ self.kernel["head"] + self.bias["head"]

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self(images), labels)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), 1e-4, weight_decay=1e-6)


def _squash(s: Tensor, axis: int) -> Tensor:
    squared = (s * s).sum(axis, keepdim=True)
    return s * squared.sqrt() / (1 + squared)


def _route(u: Tensor, weights: Tensor) -> Tensor:
    """(B, I, K), (I, J, D, K) -> (B, J, D), without materializing the votes, as in JAX."""
    input_count, output_count, output_size, input_size = weights.shape
    u, w = u.permute(1, 2, 0), weights.permute(1, 2, 0, 3).reshape(output_count, output_size, -1)
    output_sum = v = _squash(
        (w.flatten(0, 1) @ u.flatten(0, 1)).view(output_count, output_size, -1) / output_count, 1
    )
    for _ in range(2):
        logits = ((w.mT @ output_sum).view(output_count, input_count, input_size, -1) * u).sum(
            2, keepdim=True
        )
        v = _squash(w @ (logits.softmax(0) * u).flatten(1, 2), 1)
        output_sum = output_sum + v
    return v.permute(2, 0, 1)


class CapsNet(nn.Module):
    """CapsNet on MNIST, channels-last, with fused Adam."""

    image_shape = (28, 28, 1)

    def __init__(self) -> None:
        super().__init__()
        shapes = {"conv": (9, 9, 1, 256), "primary": (9, 9, 256, 256), "routed": (1152, 10, 16, 8)}
        shapes |= {"dense0": (160, 512), "dense1": (512, 1024), "pixels": (1024, 784)}
        self.kernel = nn.ParameterDict(
            {n: torch.randn(shape) * 0.02 for n, shape in shapes.items()}
        )
        self.bias = nn.ParameterDict(
            {n: torch.zeros(shape[-1]) for n, shape in shapes.items() if n != "routed"}
        )
        for name in ("conv", "primary"):
            # Stored in the order that the convolution reads, so that no step copies it.
            stored = self.kernel[name].data.permute(3, 0, 1, 2).contiguous()
            self.kernel[name].data = stored.permute(1, 2, 3, 0)

    def _conv(self, x: Tensor, name: str, stride: int) -> Tensor:
        return functional.conv2d(x, self.kernel[name].permute(3, 2, 0, 1), self.bias[name], stride)

    def _compute_capsules(self, images: Tensor) -> Tensor:
        x = self._conv(self._conv(images.permute(0, 3, 1, 2), "conv", 1).relu(), "primary", 2)
        u = _squash(x.permute(0, 2, 3, 1).reshape(len(x), -1, 8), -1)
        return _route(u, self.kernel["routed"])

    def forward(self, images: Tensor) -> Tensor:
        return self._compute_capsules(images).norm(dim=-1)

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        capsules, targets = self._compute_capsules(images), functional.one_hot(labels, 10)
        lengths = capsules.norm(dim=-1)
        margin = targets * (0.9 - lengths).relu() ** 2
        margin = margin + 0.5 * (1 - targets) * (lengths - 0.1).relu() ** 2
        x = (capsules * targets[..., None]).flatten(1)
        for name in ("dense0", "dense1"):
            x = (x @ self.kernel[name] + self.bias[name]).relu()
        x = (x @ self.kernel["pixels"] + self.bias["pixels"]).sigmoid()
        return margin.sum(1).mean() + 0.392 * functional.mse_loss(x, images.flatten(1))

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4, fused=True)


# The baseline of each preset.
NETWORKS = {
    "qcnn_cifar10:published": QCNN,
    "capsnet_mnist": CapsNet,
    "resnet_cifar10": torch_classics.ResNet,
    "googlenet_cifar10": torch_classics.GoogLeNet,
    "densenet_cifar10": torch_classics.DenseNet,
    "scenes_shallow": torch_classics.ShallowScenes,
    "scenes_improved": torch_classics.ImprovedScenes,
    "finetune_resnet18": torch_classics.ResNet18,
    "quadratic_cifar10": torch_classics.Quadratic,
    "signals": torch_signals.SignalResNet,
}
