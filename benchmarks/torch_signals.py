"""The 1-D networks in PyTorch, as 2-D ones of height 1, because only those run channels-last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_classics import ClassicNetwork
from benchmarks.torch_quaternions import expand_kernel


class SignalNetwork(ClassicNetwork):
    """A network whose `extract_features` takes (batch, channels, 1, length)."""

    image_shape = (128, 6)

    def quaternion_conv(self, x: Tensor, width: int, size: int, stride: int, name: str) -> Tensor:
        """Has no bias. The padding is Flax's "SAME" if `size - stride` is even."""
        if name not in self.kernel:
            self.kernel[name] = torch.randn(4, size, x.shape[1] // 4, width // 4) * 0.1
        kernel = expand_kernel(self.kernel[name][:, None])
        return functional.conv2d(x, kernel, stride=(1, stride), padding=(0, (size - stride) // 2))

    def forward(self, signals: Tensor) -> Tensor:
        return super().forward(signals[:, None])


class SignalResNet(SignalNetwork):
    def apply_block(self, x: Tensor, width: int, size: int, stride: int, name: str) -> Tensor:
        return self.norm(self.quaternion_conv(x, width, size, stride, name)).relu_()

    def extract_features(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        centered = x - x.mean(2, keepdim=True)
        standardized = centered * (centered.square().mean(2, keepdim=True) + 1e-6).rsqrt()
        copies = [functional.pad(copy, (0, -x.shape[-1] % 4)) for copy in (x, standardized)]
        x = torch.cat(copies, -1).permute(0, 3, 1, 2)
        x = self.apply_block(x, 16, 6, 2, "stem")
        for stage, width in enumerate((24, 32, 48), start=1):
            x = self.apply_block(x, width, 4, 2, f"down{stage}")
            x = x + self.apply_block(x, width, 3, 1, f"residual{stage}")
        x = x[:, :, 0].mT
        if not hasattr(self, "position_scale"):
            self.position_scale = nn.Parameter(torch.ones(x.shape[1:]))
        return (x * self.position_scale).mean(1)
