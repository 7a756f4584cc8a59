"""The capsule network of Sabour, Frosst and Hinton (2017), for any images and classes."""

import jax.numpy as jnp
from flax import linen
from jax import Array
from ml_collections import FrozenConfigDict

from qcnn_jax import nn, ops
from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.models.outputs import CapsuleOutput

CAPSULE_SIZE = 16
_PRIMARY_SIZE = 8


def pad_centered(images: Array, size: tuple[int, ...]) -> Array:
    """Surrounds `images` with zeros, until they are at least `size` (height, width)."""
    totals = (max(target - side, 0) for target, side in zip(size, images.shape[1:3], strict=True))
    widths = ((total // 2, total - total // 2) for total in totals)
    return jnp.pad(images, [(0, 0), *widths, (0, 0)])


class CapsNet(linen.Module):
    """A convolution, primary capsules, a routed capsule for each class, and a decoder.

    Attributes:
        settings: The config's `model.capsules`.
    """

    layers: LayerFactory
    num_classes: int
    kernel_size: int
    settings: FrozenConfigDict

    @linen.compact
    def __call__(
        self,
        images: Array,
        *,
        train: bool = False,
        labels: Array | None = None,
        perturbation: Array | None = None,
    ) -> CapsuleOutput:
        """Maps (batch, height, width, channels) to capsule lengths and a reconstruction.

        Args:
            images: Of any size. Those too small for the two kernels are padded.
            train: Whether normalization updates its statistics.
            labels: Which capsule to decode, by default the longest.
            perturbation: (batch, 16), added to that capsule. One image broadcasts over it.
        """
        layers, settings = self.layers, self.settings
        size = self.kernel_size
        images = pad_centered(images, (max(settings.pad_to, 2 * size - 1),) * 2)
        x = layers.conv(layers.encode(images), 256, size, padding="VALID", name="conv")
        x = layers.linear(
            nn.PrimaryCapsules,
            linen.relu(layers.normalize(x, train)),
            layers.round_up_channels(256 * layers.width, _PRIMARY_SIZE),
            size,
            strides=2,
            padding="VALID",
            activation=linen.relu if settings.primary_relu else None,
            name="primary",
        )
        stddev = settings.init_deviation
        capsules = nn.RoutedCapsules(
            self.num_classes,
            CAPSULE_SIZE,
            iterations=settings.iterations,
            use_bias=settings.bias,
            detach=settings.detach,
            kernel_init=linen.initializers.normal(stddev) if stddev else None,
            name="routed",
        )(x)
        lengths = ops.capsule_lengths(capsules)
        if not settings.decoder:
            return CapsuleOutput(lengths, None)
        decoded_labels = lengths.argmax(-1) if labels is None else labels
        if perturbation is not None:
            capsules = capsules + perturbation[:, None]
            decoded_labels = jnp.broadcast_to(decoded_labels, len(capsules))
        hidden = [layers.real.round_up_channels(width * layers.width) for width in (512, 1024)]
        decoder = nn.CapsuleDecoder(images.shape[1:], hidden, layers.dtype, name="decoder")
        return CapsuleOutput(lengths, decoder(capsules, decoded_labels))
