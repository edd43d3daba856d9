"""The tests' hard pair scenarios in bulk, combined with thin, aligned, very small, very large and distant shapes."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

import ioukit
from testing.generators import AXIS_ALIGNED_FORMATS, ROTATED_FORMATS, make_shapes, make_star_polygons
from testing.pair_scenarios import (
    CONCAVE_POLYGON_SCENARIOS,
    CUBOID_FORMATS,
    CUBOID_SCENARIOS,
    RECTANGLE_SCENARIOS,
    convert_cuboids_to_box3d,
    transform_cuboids,
)

Scenario = Callable[[Tensor], tuple[Tensor, Tensor]]
_SKIPPED_SCENARIOS = "very small", "very large", "far from the origin"  # every scenario is scaled and translated here


class PairSource(NamedTuple):
    fmt: str
    scenarios: Mapping[str, Scenario]
    make_pairs: Callable[[Scenario, int], list[Tensor]]  # takes one of `scenarios` and the number of pairs


def _make_touching_cuboids(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return pairs that touch at a face, an edge or a corner."""
    shifts = torch.randint(-2, 3, (len(a), 3)) / 2
    return a, transform_cuboids(a, shifts.scatter(1, torch.randint(3, (len(a), 1)), 1))


def _make_rectangle_pairs(fmt: str, scenario: Scenario, count: int) -> list[Tensor]:
    boxes = make_shapes("cxcywh_rad", count, dtype=torch.float64)
    boxes[:, 2:4] *= _sample_size_factors(count, 2)
    angles = torch.where(_sample_mask(count)[:, 0], boxes[:, 4].round() * math.pi / 4, boxes[:, 4])
    boxes[:, 4] = angles * (fmt not in AXIS_ALIGNED_FORMATS)
    pair = _translate_and_scale(torch.stack(scenario(boxes)), 2)
    if fmt in AXIS_ALIGNED_FORMATS:
        return [*ioukit.convert(pair[..., :4], "cxcywh", fmt)]
    return [*ioukit.convert(pair, "cxcywh_rad", fmt)]


def _make_concave_pairs(scenario: Scenario, count: int) -> list[Tensor]:
    pair = torch.stack(scenario(make_star_polygons(count))) * _sample_size_factors(count, 2)[:, None]
    scaled_rotation = torch.polar(_sample_scales(count), torch.randn(count, 1).double() * _sample_mask(count))
    pair = torch.view_as_real(torch.view_as_complex(pair) * scaled_rotation)
    return [*pair + _sample_offsets(count, 2)[:, None] * scaled_rotation.abs()[:, None]]


def _make_cuboid_pairs(fmt: str, scenario: Scenario, count: int) -> list[Tensor]:
    cuboids = make_shapes("cuboid", count, dtype=torch.float64)
    cuboids[:, 3:6] *= _sample_size_factors(count, 3)
    cuboids[:, 6:] = torch.where(_sample_mask(count), cuboids[:, 6:].round(), cuboids[:, 6:])
    cuboids[:, 7:9] *= fmt != "box3d"
    cuboids[:, 6] += ~cuboids[:, 6:].any(1)  # a zero quaternion becomes the identity
    pair = _translate_and_scale(torch.stack(scenario(cuboids)), 3)
    return [*(convert_cuboids_to_box3d(pair) if fmt == "box3d" else ioukit.convert(pair, "cuboid", fmt))]


SOURCES = {
    **{
        fmt: PairSource(fmt, RECTANGLE_SCENARIOS, partial(_make_rectangle_pairs, fmt))
        for fmt in (*AXIS_ALIGNED_FORMATS, *ROTATED_FORMATS, "polygon")
    },
    "concave polygon": PairSource("polygon", CONCAVE_POLYGON_SCENARIOS, _make_concave_pairs),
    **{
        fmt: PairSource(fmt, CUBOID_SCENARIOS | {"touching": _make_touching_cuboids}, partial(_make_cuboid_pairs, fmt))
        for fmt in CUBOID_FORMATS
    },
}


def iterate_batches(source_name: str, batch_size: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield a scenario's name and `batch_size` of its pairs in float32 or float64, cycling through the scenarios."""
    source = SOURCES[source_name]
    for name in cycle(name for name in source.scenarios if name not in _SKIPPED_SCENARIOS):
        a, b = source.make_pairs(source.scenarios[name], batch_size)
        dtype = random.choice([torch.float32, torch.float64])
        yield name, a.to(dtype), b.to(dtype)


def _translate_and_scale(pair: Tensor, dimension_count: int) -> Tensor:
    """Modify and return `pair`, whose shapes start with a center and sizes."""
    pair[..., :dimension_count] += _sample_offsets(pair.shape[1], dimension_count)
    pair[..., : 2 * dimension_count] *= _sample_scales(pair.shape[1])
    return pair


def _sample_size_factors(count: int, dimension_count: int) -> Tensor:
    return 10 ** (-4 * torch.rand(count, dimension_count).double() * _sample_mask(count))


def _sample_offsets(count: int, dimension_count: int) -> Tensor:
    return torch.randn(count, dimension_count).double() * 4e6 ** torch.rand(count, 1) * _sample_mask(count)


def _sample_scales(count: int) -> Tensor:
    return 10 ** ((torch.rand(count, 1).double() * 24 - 12) * _sample_mask(count))


def _sample_mask(count: int) -> Tensor:
    """Return which pairs a perturbation applies to: a third of them."""
    return torch.rand(count, 1) < 1 / 3
