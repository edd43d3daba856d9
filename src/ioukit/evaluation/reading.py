"""Validates the per-image dicts of one argument, and copies them into one table on the CPU.

Each key is converted and checked for all images at once, because a call into NumPy per image would take longer than the
evaluation itself.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..frontend.arguments import prepare_shapes
from ..frontend.declared_formats import is_empty
from ..frontend.labels import check_labels_comparable
from ..frontend.numpy_arguments import REAL_DTYPE_KINDS, as_array, as_real_array
from ..geometry.formats import Format
from ..geometry.numerics.precision import get_half_epsilon
from .objects import Objects, concatenate_shapes

type AttributeShapes = Mapping[str, tuple[int, ...]]  # the shape of one object's value, by key

_ARRAY_TYPES = {np.ndarray, Tensor}
_MISSING = object()


class ObjectReader:
    """Reads `images`, which are the argument `name`: `"predictions"` or `"targets"`."""

    def __init__(self, images: Sequence[Any], name: str, required_keys: Sequence[str]) -> None:
        self.images, self.name, self.is_prediction = images, name, name == "predictions"
        for index, image in enumerate(images):
            if type(image) is not dict and not isinstance(image, Mapping):
                expected = ", ".join(required_keys)
                raise TypeError(f"{name}[{index}] must be a dict with {expected}; got {type(image).__name__}")
        self.keys = set[str]().union(*images)
        for key in required_keys:
            self._require_key(key, range(len(images)))

    def read_objects(self, shapes: Sequence[Any], fmt: Format, attribute_shapes: AttributeShapes) -> Objects:
        """Return the objects, whose boxes in the format `fmt` are `shapes`; and set `counts`, their number per image.

        The result is a copy, so it holds no autograd graph or device memory, and the caller may reuse buffers.
        """
        boxes = self._read_boxes(shapes, fmt)
        scores, labels = self._read_numbers("scores") if self.is_prediction else None, self._read_labels()
        area = self._read_column("area", np.nan).astype(np.float64, copy=False)
        flags = {
            key: self._read_column(key, False).astype(bool, copy=False) for key in ("iscrowd", "difficult", "ignore")
        }
        for key in ("iscrowd", "difficult") if self.is_prediction else ():
            self._check_rows(flags[key], key, "is set, but only targets take that flag; predictions take 'ignore'")
        attributes = {key: self._read_numbers(key, shape) for key, shape in attribute_shapes.items()}
        return Objects(
            boxes,
            labels,
            np.zeros(len(boxes)) if scores is None else scores,
            area,
            flags["iscrowd"],
            flags["difficult"] | flags["ignore"],
            {key: values for key, values in attributes.items() if values is not None},
        )

    def read_image_ids(self) -> list[Any]:
        """Return each image's `"image_id"` as a number, a string or None."""
        image_ids = [image.get("image_id") for image in self.images]
        for index, image_id in enumerate(image_ids):
            if image_id is not None and type(image_id) not in (int, str):
                array = as_array(image_id, name := self._describe(index, "image_id"))
                if array.size != 1:
                    raise ValueError(f"{name} must be one number or string; got shape {array.shape}")
                image_ids[index] = array.item()
        return image_ids

    def read_label_lists(self, key: str) -> list[NDArray[Any] | None]:
        """Return each image's labels under `key`, or None if it lacks that key."""
        return [
            as_array(image[key], self._describe(index, key)).flatten() if key in image else None
            for index, image in enumerate(self.images)
        ]

    def _read_boxes(self, values: Sequence[Any], fmt: Format) -> NDArray[Any]:
        arrays = [self._convert_shapes(value, index, fmt) for index, value in enumerate(values)]
        array_shapes = [array.shape for array in arrays]
        self.counts = [shape[0] if shape else 1 for shape in array_shapes]
        self._nonempty = [index for index, count in enumerate(self.counts) if count]
        layouts = {(arrays[i].dtype, array_shapes[i][1:]): i for i in reversed(self._nonempty)}
        for index in sorted(layouts.values()):
            if arrays[index].dtype != object:
                _check_layout(arrays[index], self._describe(index, "boxes"), fmt, batch_ndim=1)
        if not layouts:
            return prepare_shapes([], fmt, "boxes").numpy()
        arrays = [arrays[index] for index in self._nonempty]
        if len({shape for _, shape in layouts}) == 1 and arrays[0].ndim > 1:
            boxes = _concatenate(arrays, np.float64)
        else:
            boxes = concatenate_shapes([x if x.ndim == 1 else _concatenate([x], np.float64) for x in arrays])
        if not np.isfinite(np.concatenate(boxes.tolist()) if boxes.dtype == object else boxes).all():
            self._check_rows(np.array([not np.isfinite(shape).all() for shape in boxes]), "boxes", "is not finite")
        if fmt.is_valid_target and not self.is_prediction:
            components = torch.from_numpy(boxes).flatten(1).unbind(1)
            is_valid = fmt.is_valid_target(components, max(map(get_half_epsilon, values))).numpy()
            self._check_rows(
                ~is_valid, "boxes", "is not a cuboid with its corners in that order; see ioukit.sort_corners"
            )
        return boxes

    def _convert_shapes(self, value: Any, index: int, fmt: Format) -> Any:
        """Return one image's shapes as a tensor or an array, which holds objects if they differ in length."""
        if type(value) is Tensor or (type(value) is np.ndarray and value.dtype != object):
            return value
        name = self._describe(index, "boxes")
        if fmt.name != "polygon" or not isinstance(value, list | tuple | np.ndarray) or is_empty(value):
            return as_real_array(value, name)
        polygons = [as_real_array(polygon, f"{name}[{i}]") for i, polygon in enumerate(value)]
        for i in {polygon.shape: i for i, polygon in enumerate(polygons)}.values():
            _check_layout(polygons[i], f"{name}[{i}]", fmt, batch_ndim=0)
        return concatenate_shapes([polygon[None].astype(np.float64) for polygon in polygons])

    def _read_labels(self) -> NDArray[Any]:
        """Return int64 or strings. Without the key, all are 0."""
        self._require_key("labels", self._nonempty if "labels" in self.keys else ())
        labels = self._read_column("labels", 0)
        if labels.dtype.kind not in REAL_DTYPE_KINDS:
            return labels.astype(str, copy=False)
        if labels.dtype.kind == "f":
            self._check_rows(~np.isfinite(labels) | (labels != np.rint(labels)), "labels", "is not an integer")
        return labels.astype(np.int64, copy=False)

    def _read_numbers(self, key: str, item_shape: tuple[int, ...] = ()) -> NDArray[np.float64] | None:
        """Return the values of a key that either every image with objects has, or none has."""
        if key not in self.keys:
            return None
        self._require_key(key, self._nonempty)
        values = self._read_column(key, np.nan, item_shape).astype(np.float64, copy=False)
        self._check_rows(np.isnan(values), key, "is NaN")
        if item_shape:
            self._check_rows(np.isinf(values), key, "is not finite")
        return values

    def _read_column(self, key: str, default: Any, item_shape: tuple[int, ...] = ()) -> NDArray[Any]:
        """Return one value per object, which is `default` in the images that lack `key`."""
        if key not in self.keys:
            return np.broadcast_to(default, sum(self.counts))  # takes no memory
        convert = as_array if key == "labels" else as_real_array
        arrays = [image.get(key, _MISSING) for image in self.images]
        for index in [i for i, array in enumerate(arrays) if type(array) not in _ARRAY_TYPES]:
            value = np.full(self.counts[index], default) if arrays[index] is _MISSING else arrays[index]
            arrays[index] = convert(value, self._describe(index, key))
        expected_shapes = [(count, *item_shape) for count in self.counts] if item_shape else zip(self.counts)
        for index in compress(range(len(arrays)), map(ne, map(attrgetter("shape"), arrays), expected_shapes)):
            if self.counts[index] or not is_empty(arrays[index]):
                raise ValueError(
                    f"{self._describe(index, key)} has shape {tuple(arrays[index].shape)}, but there are "
                    f"{self.counts[index]} boxes" + (f", each with {item_shape[0]} numbers" if item_shape else "")
                )
        samples = {arrays[index].dtype: index for index in self._nonempty}.values()
        check_labels_comparable(*(convert(arrays[index], self._describe(index, key)) for index in samples))
        arrays = [*compress(arrays, self.counts)]
        return _concatenate(arrays) if arrays else np.full((0, *item_shape), default)

    def _require_key(self, key: str, image_indices: Sequence[int]) -> None:
        for index in image_indices:
            if key not in self.images[index]:
                raise ValueError(f"{self.name}[{index}] has no {key!r}; its keys are {list(self.images[index])}")

    def _check_rows(self, is_invalid: NDArray[np.bool_], key: str, problem: str) -> None:
        if is_invalid.any():
            row, offsets = np.argwhere(is_invalid)[0, 0], np.cumsum([0, *self.counts])
            index = int(offsets.searchsorted(row, "right")) - 1
            raise ValueError(f"{self._describe(index, key)}[{row - offsets[index]}] {problem}")

    def _describe(self, index: int, key: str) -> str:
        return f"{self.name}[{index}][{key!r}]"


def _check_layout(array: Any, name: str, fmt: Format, batch_ndim: int) -> None:
    tensor = prepare_shapes(array, fmt, name)
    if len(fmt.get_batch_shape(tensor)) != batch_ndim:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but 'boxes' must list the shapes of one image")


def _concatenate(arrays: Sequence[Any], dtype: Any = None) -> NDArray[Any]:
    """Return a copy of tensors and arrays as one array. Tensors of one dtype and device take a single transfer."""
    types = set(map(type, arrays))
    if types == {Tensor} and len({(tensor.dtype, tensor.device) for tensor in arrays}) == 1:
        return np.asarray(as_array(torch.cat(list(arrays)), "the values"), dtype)
    return np.concatenate([as_array(x, "the values") for x in arrays] if Tensor in types else arrays, dtype=dtype)
