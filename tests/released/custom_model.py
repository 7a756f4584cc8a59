"""The module of `runs/format1_custom`, with parameters that the optimizer's masks must classify."""

import flax.linen as nn


class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train=False):
        x = nn.Conv(4, (5, 5), strides=5)(images).reshape(len(images), -1, 4)
        x += nn.MultiHeadDotProductAttention(2, name="multihead_attn")(x)
        x = nn.Dropout(0.25, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x.mean(1))
