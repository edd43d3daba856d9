"""Normalizes class labels, which may be numbers or strings."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils.torch_compat import is_exporting_to_onnx
from .arguments import as_auxiliary_tensor
from .numpy_arguments import REAL_DTYPE_KINDS, as_array


def encode_labels(labels: Any, scores: Tensor) -> Tensor:
    """Return int64 codes that are equal exactly where `labels` are, with the shape and device of `scores`.

    Floats are accepted because detectors often store labels in one tensor with the boxes.
    """
    if isinstance(labels, Tensor):
        labels = as_auxiliary_tensor(labels, "labels", scores).detach()
    else:  # they may be strings
        array = as_array(labels, "labels")
        codes = array if array.dtype.kind in "biu" else np.unique(array, return_inverse=True)[1].reshape(array.shape)
        labels = torch.from_numpy(codes.astype(np.int64))
    if labels.shape != scores.shape:
        raise ValueError(f"labels has shape {tuple(labels.shape)}, but needs one for each of {len(scores)} shapes")
    if labels.is_floating_point() and is_exporting_to_onnx():  # which cannot read bits, or sort NaN
        ordered = torch.where(labels == labels, labels.clamp(max=torch.finfo(labels.dtype).max), torch.inf)
        labels = ordered.unique(return_inverse=True)[1]
    elif labels.is_floating_point():  # the bit pattern is the code. Adding 0 turns -0.0 into 0.0
        labels = (labels + 0).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[labels.itemsize])
    encoded: Tensor = labels.to(scores.device, torch.int64).contiguous()
    return encoded


def encode_label_pair(labels: Any, other_labels: Any) -> list[NDArray[np.int64]]:
    """Return an array of codes for each argument, in its shape. Codes are equal exactly where the labels are."""
    arrays = [as_array(x, "labels") for x in (labels, other_labels)]
    check_labels_comparable(*arrays)
    if all(array.dtype.kind in "biu" or not array.size for array in arrays):
        return [array.astype(np.int64) for array in arrays]
    codes = np.unique(np.concatenate([x.ravel() for x in arrays if x.size]), return_inverse=True, equal_nan=False)[1]
    return [codes[: arrays[0].size].reshape(arrays[0].shape), codes[arrays[0].size :].reshape(arrays[1].shape)]


def check_labels_comparable(*labels: NDArray[Any]) -> None:
    """Raise `TypeError` if some arrays hold strings and others numbers, which would never match."""
    if len({array.dtype.kind in REAL_DTYPE_KINDS for array in labels if array.size}) > 1:
        raise TypeError("some labels are strings and some are numbers; use one type for predictions and targets")
