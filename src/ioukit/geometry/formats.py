"""The table of coordinate formats: what each one holds and supports, and how two shapes in it become a pair."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

from torch import Tensor

from ..compiler.formula import VARIABLE_LENGTH, Components, ItemShape
from ..utils.lookup import look_up
from . import bounds, containment, volumes
from .algorithms.corner_order import is_parallelepiped
from .numerics.precision import promote_to_float64
from .shapes.axis_aligned import Interval, IntervalPair, UprightPair
from .shapes.box3d import Box3dPair
from .shapes.cuboid import CornersPair, CuboidPair, EllipsoidPair
from .shapes.polygon import PolygonPair
from .shapes.polyhedron import PolyhedronPair
from .shapes.projection import ProjectionPair
from .shapes.rotated import EllipsePair, RotatedBox, RotatedPair

MAX_VERTICES = 1024


@dataclass(eq=False)
class Format:
    """One value of `fmt`.

    Attributes:
        name: That value, in lowercase.
        family: Its group of formats. A kind supports whole families, so their formats must agree in `has_exact_iou`
            and `has_enclosure`.
        dimensions: 2 or 3.
        item_shape: The trailing dimensions of an array that hold one shape.
        construct_pair: Builds a pair from the components of the prediction and the target, in their dtype.
        compute_bounds: Returns a shape's axis-aligned bounding box.
        compute_depth: Takes a shape, a point and any face tables, and returns the point's depth inside the shape.
        compute_volume: Returns a shape's area or volume, by which `average_precision` groups objects.
        is_valid_target: For a format in which some finite coordinates describe no such shape. It takes the components,
            and the machine epsilon of the half-precision dtype that they were cast from, or 0.
        is_axis_aligned: Whether its shapes are axis-aligned boxes.
        has_exact_iou: Whether its pair is a `Pair`.
        has_enclosure: Whether its pair is an `EnclosurePair`, as GIoU requires.
        has_orthogonal_normals: Whether each shape has `dimensions` mutually orthogonal normals.
        has_faces: Whether a shape also needs the option `faces`.
    """

    name: str
    _: KW_ONLY
    family: str
    dimensions: int
    item_shape: ItemShape
    construct_pair: Callable[..., ProjectionPair]
    compute_bounds: Callable[[Components], bounds.Bounds]
    compute_depth: Callable[..., Tensor]
    compute_volume: Callable[[Components], Tensor] | None = None
    is_valid_target: Callable[[Components, float], Tensor] | None = None
    is_axis_aligned: bool = False
    has_exact_iou: bool = False
    has_enclosure: bool = False
    has_orthogonal_normals: bool = False
    has_faces: bool = False

    @property
    def has_variable_length(self) -> bool:
        return VARIABLE_LENGTH in self.item_shape

    @property
    def conversion_key(self) -> str:
        """Its key in `CONVERSIONS`. The 2-D box formats share one key per family."""
        return self.name

    def make_pair(self, pred: Components, target: Components, *tables: Components) -> ProjectionPair:
        """Return the pair of `pred` and `target`, in a dtype that suffices for any input. `tables` index the faces."""
        # In float32, rotating an offset along a thin shape would round away the offset across it.
        return self.construct_pair([*map(promote_to_float64, pred)], [*map(promote_to_float64, target)], *tables)

    def matches_shape(self, shape: Sequence[int]) -> bool:
        """Return whether the array shape `shape` ends in `item_shape`, with a valid number of vertices."""
        if self.item_shape[0] != VARIABLE_LENGTH:
            return shape[-len(self.item_shape) :] == self.item_shape
        return len(shape) > 1 and shape[-1] == self.item_shape[1] and self.item_shape[1] < shape[-2] <= MAX_VERTICES

    def get_batch_shape(self, x: Tensor) -> tuple[int, ...]:
        return x.shape[: -len(self.item_shape)]


class AxisAlignedFormat(Format):
    """Holds the two `interval_fields` of an `Interval`, each for x and then y. `make_interval` takes those two."""

    def __init__(
        self, name: str, make_interval: Callable[[Tensor, Tensor], Interval], interval_fields: tuple[str, str]
    ) -> None:
        def compute_bounds(box: Components) -> bounds.Bounds:
            return [make_interval(*box[axis::2]) for axis in (0, 1)]

        super().__init__(
            name,
            family="upright",
            dimensions=2,
            item_shape=(4,),
            construct_pair=self.make_pair,
            compute_bounds=compute_bounds,
            compute_depth=lambda box, point: containment.compute_aabb_depth(compute_bounds(box), point),
            compute_volume=lambda box: volumes.multiply_sizes(interval.size for interval in compute_bounds(box)),
            is_axis_aligned=True,
            has_exact_iou=True,
            has_enclosure=True,
            has_orthogonal_normals=True,
        )
        self.make_interval, self.interval_fields = make_interval, interval_fields

    @property
    def conversion_key(self) -> str:
        return self.family

    def make_pair(self, pred: Components, target: Components, *tables: Components) -> ProjectionPair:
        x, y = (self._make_interval_pair(*pred[axis::2], *target[axis::2]) for axis in (0, 1))
        return UprightPair(x, y)

    def _make_interval_pair(
        self, pred_first: Tensor, pred_second: Tensor, target_first: Tensor, target_second: Tensor
    ) -> IntervalPair:
        if "size" in self.interval_fields:  # far from the origin, adding a size to a position would round the size away
            origin = pred_first.detach()
            pred_first, target_first = pred_first - origin, target_first - origin
        pred = self.make_interval(pred_first, pred_second)
        return IntervalPair(pred, self.make_interval(target_first, target_second))


class RotatedFormat(Format):
    """Holds a center, a width, a height and an angle. `quarter_turn` is the angle that rotates +x to +y."""

    def __init__(self, name: str, quarter_turn: float) -> None:
        def construct_pair(pred: Components, target: Components) -> RotatedPair:
            return RotatedPair(RotatedBox(*pred), RotatedBox(*target), quarter_turn)

        super().__init__(
            name,
            family="rotated",
            dimensions=2,
            item_shape=(5,),
            construct_pair=construct_pair,
            compute_bounds=partial(bounds.compute_rotated_aabb, quarter_turn=quarter_turn),
            compute_depth=partial(containment.compute_rotated_depth, quarter_turn=quarter_turn),
            compute_volume=volumes.compute_rotated_area,
            has_exact_iou=True,
            has_enclosure=True,
            has_orthogonal_normals=True,
        )
        self.quarter_turn = quarter_turn

    @property
    def conversion_key(self) -> str:
        return self.family


_FORMAT_TABLE = (
    AxisAlignedFormat("xyxy", Interval.from_endpoints, ("low", "high")),
    AxisAlignedFormat("ltwh", Interval.from_low, ("low", "size")),
    AxisAlignedFormat("cxcywh", Interval.from_center, ("center", "size")),
    RotatedFormat("cxcywh_rad", math.pi / 2),
    RotatedFormat("cxcywh_deg", 90),
    RotatedFormat("cxcywh_deg_ccw", -90),
    Format(
        "polygon",
        family="polygon",
        dimensions=2,
        item_shape=(VARIABLE_LENGTH, 2),
        construct_pair=PolygonPair,
        compute_bounds=bounds.compute_vertices_aabb,
        compute_depth=containment.compute_polygon_depth,
        compute_volume=volumes.compute_polygon_area,
        has_exact_iou=True,
        has_enclosure=True,
    ),
    Format(
        "ellipse",
        family="ellipse",
        dimensions=2,
        item_shape=(5,),
        construct_pair=EllipsePair.from_components,
        compute_bounds=bounds.compute_rotated_aabb,
        compute_depth=containment.compute_ellipse_depth,
        has_orthogonal_normals=True,
    ),
    Format(
        "box3d",
        family="box3d",
        dimensions=3,
        item_shape=(7,),
        construct_pair=Box3dPair,
        compute_bounds=bounds.compute_box3d_aabb,
        compute_depth=containment.compute_box3d_depth,
        compute_volume=volumes.compute_box_volume,
        has_exact_iou=True,
        has_enclosure=True,
        has_orthogonal_normals=True,
    ),
    Format(
        "cuboid",
        family="cuboid",
        dimensions=3,
        item_shape=(10,),
        construct_pair=CuboidPair.from_quaternions,
        compute_bounds=bounds.compute_cuboid_aabb,
        compute_depth=containment.compute_cuboid_depth,
        compute_volume=volumes.compute_box_volume,
        has_exact_iou=True,
        has_orthogonal_normals=True,
    ),
    Format(
        "corners3d",
        family="cuboid",
        dimensions=3,
        item_shape=(8, 3),
        construct_pair=CornersPair.from_corners,
        compute_bounds=bounds.compute_corners_aabb,
        compute_depth=containment.compute_corners_depth,
        compute_volume=volumes.compute_corners_volume,
        is_valid_target=is_parallelepiped,
        has_exact_iou=True,
    ),
    Format(
        "ellipsoid",
        family="ellipsoid",
        dimensions=3,
        item_shape=(10,),
        construct_pair=EllipsoidPair.from_quaternions,
        compute_bounds=bounds.compute_cuboid_aabb,
        compute_depth=containment.compute_ellipsoid_depth,
        has_orthogonal_normals=True,
    ),
    Format(
        "polyhedron",
        family="polyhedron",
        dimensions=3,
        item_shape=(VARIABLE_LENGTH, 3),
        construct_pair=PolyhedronPair,
        compute_bounds=bounds.compute_vertices_aabb,
        compute_depth=containment.compute_polyhedron_depth,
        has_faces=True,
    ),
)


def _list_families(formats: Iterable[Format]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(fmt.family for fmt in formats))


FORMATS = {fmt.name: fmt for fmt in _FORMAT_TABLE}
FAMILIES = _list_families(_FORMAT_TABLE)
AXIS_ALIGNED_FAMILIES = _list_families(fmt for fmt in _FORMAT_TABLE if fmt.is_axis_aligned)
ENCLOSURE_FAMILIES = _list_families(fmt for fmt in _FORMAT_TABLE if fmt.has_enclosure)
EXACT_IOU_FAMILIES = _list_families(fmt for fmt in _FORMAT_TABLE if fmt.has_exact_iou)

_AMBIGUOUS_ANGLE_HINT = (
    "is ambiguous: the angle is radians from +x towards +y in MMRotate and Ultralytics (use 'cxcywh_rad'), degrees in "
    "the same direction in OpenCV (use 'cxcywh_deg'), and degrees in the opposite direction in torchvision and "
    "Detectron2 (use 'cxcywh_deg_ccw')"
)
# For the names that other libraries use.
_NAME_HINTS = {
    "xywh": "is ambiguous: x and y are the top-left corner in torchvision and COCO (use 'ltwh'), "
    "and the center in Ultralytics (use 'cxcywh')",
    "xywhr": "is ambiguous: it is the center and radians in Ultralytics (use 'cxcywh_rad'), and a corner and degrees "
    "in torchvision (convert that to its 'cxcywhr', then use 'cxcywh_deg_ccw')",
    "xywha": _AMBIGUOUS_ANGLE_HINT,
    "cxcywhr": _AMBIGUOUS_ANGLE_HINT,
    "cxcywha": _AMBIGUOUS_ANGLE_HINT,
    "xyxyxyxy": "is called 'polygon' here, with the shape (..., 4, 2). "
    "Use 'polygon', and reshape an (N, 8) array with boxes.reshape(-1, 4, 2)",
}


def find_format(name: str) -> Format:
    """Return the format called `name`, in any letter case. Raises `ValueError` if it is unknown or ambiguous."""
    if isinstance(name, str) and name.lower() in _NAME_HINTS:
        raise ValueError(f"format {name!r} {_NAME_HINTS[name.lower()]}")
    return look_up(FORMATS, name, "format")


def join_format_names(*families: str) -> str:
    """Return the quoted, comma-separated names of the formats in `families`."""
    return ", ".join(repr(fmt.name) for fmt in _FORMAT_TABLE if fmt.family in families)
