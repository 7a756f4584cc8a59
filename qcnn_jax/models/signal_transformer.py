"""A small transformer for signals, whose projections are in any algebra."""

from flax import linen
from jax import Array

from qcnn_jax import nn
from qcnn_jax.models.layer_factory import LayerFactory

_WIDTH = 64
_HEAD_COUNT = 4
_BLOCK_COUNT = 2
# Attention costs the square of this, whatever the length of the signal.
_MAX_TOKEN_COUNT = 32


class SignalTransformer(linen.Module):
    """Maps signals (batch, length, channels) to (batch, `output_count`).

    Strided convolutions embed overlapping patches as tokens. The blocks normalize before each
    residual branch (Xiong et al., 2020), and the head reads the mean token.
    """

    layers: LayerFactory
    output_count: int
    dropout: float = 0.0

    @linen.compact
    def __call__(self, signals: Array, train: bool = False) -> Array:
        layers = self.layers
        x = self._embed_patches(layers.encode(signals), train)
        positions = self.param("positions", linen.initializers.normal(0.02), x.shape[1:])
        x += positions[None].astype(x.dtype)
        for _ in range(_BLOCK_COUNT):
            for branch in (self._apply_attention, self._apply_mlp):
                x += layers.dropout(branch(self._normalize(x)), self.dropout, train)
        return layers.logits(self._normalize(x).mean(1), self.output_count)

    @linen.nowrap
    def _embed_patches(self, x: Array, train: bool) -> Array:
        while True:
            stride = 4 if x.shape[1] > 4 * _MAX_TOKEN_COUNT else 2
            x = self.layers.conv(x, _WIDTH, 2 * stride + 1, strides=stride)
            x = linen.gelu(self.layers.normalize(x, train))
            if x.shape[1] <= _MAX_TOKEN_COUNT:
                return x

    @linen.nowrap
    def _normalize(self, x: Array) -> Array:
        # One scale for each real channel, so that only the linear layers differ between algebras.
        return nn.RMSNorm(dtype=self.layers.dtype)(x)

    @linen.nowrap
    def _apply_attention(self, x: Array) -> Array:
        layers = self.layers
        width = _HEAD_COUNT * layers.round_up_channels(x.shape[-1] / _HEAD_COUNT)
        algebra = layers.algebra_spec.algebra
        return nn.Attention(_HEAD_COUNT, layers.dtype, qkv_features=width, algebra=algebra)(x)

    @linen.nowrap
    def _apply_mlp(self, x: Array) -> Array:
        return self.layers.dense(linen.gelu(self.layers.dense(x, 2 * _WIDTH)), _WIDTH)
