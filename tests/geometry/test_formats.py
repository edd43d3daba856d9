"""The fields of each entry in the format table agree with its pair class."""

import pytest
import torch

from ioukit.geometry.formats import ENCLOSURE_FAMILIES, EXACT_IOU_FAMILIES, FORMATS
from ioukit.geometry.shapes.axis_aligned import UprightPair
from ioukit.geometry.shapes.pair import EnclosurePair, Pair


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_capability_fields_match_pair_class_and_family(fmt):
    if fmt.has_variable_length:
        components = torch.rand(fmt.dimensions, 5).unbind()
    else:
        components = torch.rand(fmt.item_shape).flatten().unbind()
    tables = [()] * 6 if fmt.has_faces else []
    pair = fmt.make_pair(components, components, *tables)
    assert fmt.is_axis_aligned == isinstance(pair, UprightPair)
    assert fmt.has_exact_iou == isinstance(pair, Pair) == (fmt.family in EXACT_IOU_FAMILIES)
    assert fmt.has_enclosure == isinstance(pair, EnclosurePair) == (fmt.family in ENCLOSURE_FAMILIES)
    assert len(fmt.compute_bounds(components)) == fmt.dimensions
