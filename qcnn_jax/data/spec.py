"""All that a model must know about its data. A run saves it, so that prediction needs no data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

IGNORED_LABEL = -1


class Scaling(NamedTuple):
    """The map (x - offset) / scale, with one offset and one scale for each channel."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    def apply(self, values: Any) -> Any:
        """Standardizes a NumPy or JAX array, to float32."""
        offset, scale = self._broadcast(values)
        return ((values - offset) / scale).astype(np.float32)

    def invert(self, values: Any) -> Any:
        """Returns standardized values in their unit. A NumPy array gives float64."""
        offset, scale = self._broadcast(values)
        return values * scale + offset

    def _broadcast(self, values: Any) -> list[np.ndarray]:
        # In float64, so that a large offset is removed before the values are rounded to float32.
        return [np.array(x, np.float64, ndmin=values.ndim) for x in (self.offset, self.scale)]


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """The shapes, classes and preprocessing of a dataset.

    Attributes:
        input_shape: (*space, channels).
        class_names: The name of each class, if the task has classes.
        input_dtype: "uint8" for 8-bit images, otherwise "float32".
        is_image: Whether the inputs are pixels on the scale 0 to 255.
        is_binary: Whether the pixels were given as the integers 0 and 1.
        layout: The `data.layout` in which the user's arrays were given.
        input_scaling: The standardization of the inputs. Without one, pixels are mapped to
            `data.pixel_range` on the device.
        target_shape: The shape of one example's target.
        target_dtype: The type of a batch's targets.
        target_scaling: The standardization of the targets, if they have one.
        has_dense_targets: Whether the targets begin with the spatial axes of the inputs.
        target_max_value: The value of white, if the targets are image files that have one.
        mask_values: For masks, the label value of each class, in increasing order.
        class_frequencies: The fraction of the training targets that has each class.
    """

    input_shape: tuple[int, ...]
    class_names: tuple[str, ...] = ()
    input_dtype: str = "uint8"
    is_image: bool = True
    is_binary: bool = False
    layout: str = "channels_last"
    input_scaling: Scaling | None = None
    target_shape: tuple[int, ...] = ()
    target_dtype: str = "int32"
    target_scaling: Scaling | None = None
    has_dense_targets: bool = False
    target_max_value: int = 0
    mask_values: tuple[int, ...] = ()
    class_frequencies: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Reads the "data" of a manifest. The defaults describe formats 1 and 2."""
        names = {field.name for field in dataclasses.fields(cls)}
        fields: dict[str, Any] = {"input_shape": tuple(record["image_shape"])}
        for name in names & record.keys():
            value = record[name]
            if name.endswith("_scaling") and value is not None:
                fields[name] = Scaling(*map(tuple, value))
            else:
                fields[name] = tuple(value) if isinstance(value, list) else value
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        """Returns the record that `from_json` reads."""
        record = dataclasses.asdict(self)
        return {"image_shape": record.pop("input_shape"), **record}

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The input shape without its channels."""
        return self.input_shape[:-1]

    @property
    def batch_dtype(self) -> str:
        """The type of the inputs after `prepare_inputs`."""
        return "float32" if self.input_scaling else self.input_dtype

    def describe_inputs(self) -> str:
        """Names the inputs for a message, as in "32x32x3 images"."""
        kind = "images" if self.is_image else "arrays" if self.spatial_shape else "features"
        return f"{'x'.join(map(str, self.input_shape))} {kind}"

    def prepare_inputs(self, inputs: Any) -> Any:
        """Converts channels-last inputs in their own unit to those of a batch."""
        return self.input_scaling.apply(inputs) if self.input_scaling else inputs

    def prepare_targets(self, targets: np.ndarray) -> np.ndarray:
        """Converts targets as the user gave them to those of a batch."""
        if self.target_scaling:
            return self.target_scaling.apply(targets)
        if self.mask_values:
            values = np.array(self.mask_values)
            indices = np.searchsorted(values, targets).clip(max=len(values) - 1)
            targets = np.where(values[indices] == targets, indices, IGNORED_LABEL)
        return targets.astype(self.target_dtype, copy=False)
