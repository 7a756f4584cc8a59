"""The classic and quadratic networks in PyTorch: channels-last, with fused norms and AdamW.

They have the optimizations of the JAX models: pooling before ReLU and before the stem's batch norm,
and DenseNet's average pooling before its transitions. Parameters are created on first use, with
Flax's names and shapes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ClassicNetwork(nn.Module):
    """The layers, the loss and the optimizer. A subclass implements `extract_features`."""

    image_shape = (32, 32, 3)

    def __init__(self) -> None:
        super().__init__()
        self.kernel, self.bias, self.scale, self.coefficients = map(nn.ParameterDict, [None] * 4)
        self(torch.zeros(2, *self.image_shape))
        for name, statistic in self.named_buffers():
            statistic.fill_(name.endswith("variance"))

    def conv(self, x: Tensor, width: int, size: int, name: str, **options: int) -> Tensor:
        options = {"bias": True, "padding": size // 2} | options
        if name not in self.kernel:
            # Stored in the order that the convolution reads, so that no step copies it.
            stored = torch.randn(width, size, size, x.shape[1]) * 0.05
            self.kernel[name] = stored.permute(1, 2, 3, 0)
            if options["bias"]:
                self.bias[name] = torch.zeros(width)
        options["bias"] = self.bias[name] if options["bias"] else None
        return functional.conv2d(x, self.kernel[name].permute(3, 2, 0, 1), **options)

    def dense(self, x: Tensor, width: int, name: str) -> Tensor:
        if name not in self.kernel:
            self.kernel[name] = torch.randn(x.shape[1], width) * 0.02
            self.bias[name] = torch.zeros(width)
        return x @ self.kernel[name] + self.bias[name]

    def norm(self, x: Tensor) -> Tensor:
        name = f"BatchNorm_{self.norm_count}"
        self.norm_count += 1
        if name not in self.scale:
            self.scale[name], self.bias[name] = torch.ones(x.shape[1]), torch.zeros(x.shape[1])
            for moment in ("mean", "variance"):
                self.register_buffer(f"{name}_{moment}", torch.ones(x.shape[1]), persistent=False)
        mean, variance = getattr(self, f"{name}_mean"), getattr(self, f"{name}_variance")
        return functional.batch_norm(
            x, mean, variance, self.scale[name], self.bias[name], self.training
        )

    def downsample(self, x: Tensor) -> Tensor:
        return self.norm(functional.max_pool2d(x, 3, 2, 1)).relu_()

    def forward(self, images: Tensor) -> Tensor:
        self.norm_count = 0
        return self.dense(self.extract_features(images.permute(0, 3, 1, 2)), 10, "head")

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self(images), labels, label_smoothing=0.1)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class ResNet(ClassicNetwork):
    widths, blocks, imagenet = (16, 32, 64), 3, False

    def stem(self, x: Tensor) -> Tensor:
        return self.downsample(self.conv(x, 64, 3, "stem"))

    def extract_features(self, x: Tensor) -> Tensor:
        x, bias = self.stem(x), not self.imagenet
        for stage, width in enumerate(self.widths):
            for block in range(self.blocks):
                name, stride = f"stage{stage}_{block}", 2 if stage and not block else 1
                y = self.conv(x, width, 3, f"{name}_conv0", stride=stride, bias=bias)
                y = self.norm(self.conv(self.norm(y).relu_(), width, 3, f"{name}_conv1", bias=bias))
                if x.shape != y.shape:
                    x = self.conv(x, width, 1, f"{name}_shortcut", stride=stride, bias=bias)
                    x = self.norm(x) if self.imagenet else x
                x = (x + y).relu_()
        return x.mean((2, 3))


class ResNet18(ResNet):
    widths, blocks, imagenet, image_shape = (64, 128, 256, 512), 2, True, (224, 224, 3)

    def stem(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x, 64, 7, "stem", stride=2, bias=False))
        return functional.max_pool2d(x, 3, 2, 1).relu()


class GoogLeNet(ClassicNetwork):
    groups = (
        (2, (16, 32, 32, 16, 8, 8)),
        (5, (24, 32, 48, 16, 12, 12)),
        (2, (32, 48, 64, 16, 16, 16)),
    )

    def conv_norm_relu(self, x: Tensor, width: int, size: int, name: str) -> Tensor:
        return self.norm(self.conv(x, width, size, name)).relu_()

    def extract_features(self, x: Tensor) -> Tensor:
        x = self.conv_norm_relu(self.conv_norm_relu(x, 64, 3, "stem0"), 64, 1, "stem1")
        x = self.downsample(self.conv(x, 64, 3, "stem2"))
        for group, (blocks, (width_1x1, *branch_widths, pool_width)) in enumerate(self.groups):
            x = functional.max_pool2d(x, 3, 2, 1) if group else x
            for name in (f"group{group}_{block}" for block in range(blocks)):
                branches = [self.conv_norm_relu(x, width_1x1, 1, f"{name}_1x1")]
                for size, (reduced_width, width) in (
                    (3, branch_widths[:2]),
                    (5, branch_widths[2:]),
                ):
                    y = self.conv_norm_relu(x, reduced_width, 1, f"{name}_before{size}x{size}")
                    branches.append(self.conv_norm_relu(y, width, size, f"{name}_{size}x{size}"))
                y = functional.max_pool2d(x, 3, 1, 1)
                x = torch.cat([*branches, self.conv_norm_relu(y, pool_width, 1, f"{name}_pool")], 1)
        return x.mean((2, 3))


class DenseNet(ClassicNetwork):
    def extract_features(self, x: Tensor) -> Tensor:
        x = self.downsample(self.conv(x, 64, 3, "stem"))
        for block in range(4):
            if block:
                x = functional.avg_pool2d(self.norm(x).relu_(), 2)
                x = self.conv(x, 64, 1, f"transition{block}")
            for name in (f"block{block}_{layer}" for layer in range(4)):
                y = self.conv(self.norm(x).relu_(), 64, 1, f"{name}_1x1")
                x = torch.cat([x, self.conv(self.norm(y).relu_(), 16, 3, f"{name}_3x3")], 1)
        return self.norm(x).relu_().mean((2, 3))


class ShallowScenes(ClassicNetwork):
    image_shape, dropout_rates = (64, 64, 1), (0.0, 0.0)

    def hidden_norm(self, x: Tensor) -> Tensor:
        return x

    def extract_features(self, x: Tensor) -> Tensor:
        conv_dropout, head_dropout = self.dropout_rates
        for index, width in enumerate((8, 16, 32)):
            if index:
                x = functional.dropout(
                    functional.max_pool2d(x, 2).relu(), conv_dropout, self.training
                )
            x = self.conv(x, width, 3, f"conv{index}", padding=0)
            x = self.hidden_norm(x.contiguous(memory_format=torch.channels_last))
        return functional.dropout(
            x.relu().permute(0, 2, 3, 1).flatten(1), head_dropout, self.training
        )


class ImprovedScenes(ShallowScenes):
    hidden_norm, dropout_rates = ClassicNetwork.norm, (0.05, 0.5)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(super().forward(images))


class Quadratic(ClassicNetwork):
    def apply_quadratic(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        if name not in self.coefficients:
            self.coefficients[name] = torch.tensor([0, 0, 0.1, 0.5, 0.5, 0])
        a, b, c, d, e, f = self.coefficients[name]
        return (a * x + c * y + d) * x + (b * y + e) * y + f

    def extract_features(self, x: Tensor) -> Tensor:
        for index, width in enumerate((32, 64, 32)):
            x = self.norm(self.conv(x, width, 3, f"conv{index}", bias=False))
            pairs = x.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unbind(3)
            x = self.apply_quadratic(*pairs, f"ConvQuadratic_{index}").permute(0, 3, 1, 2)
            x = functional.max_pool2d(x, 2) if index < 2 else x
        x = self.norm(self.dense(x.permute(0, 2, 3, 1).flatten(1), 64, "dense0"))
        return self.apply_quadratic(*x.chunk(2, 1), "DenseQuadratic_0")
