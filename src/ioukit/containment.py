"""The point-in-shape test."""

from typing import Any

from torch import Tensor

from .frontend.arguments import ArrayLike, convert_to_input_type, prepare_points
from .frontend.containment import ContainmentFormula
from .frontend.declared_formats import resolve_format
from .frontend.faces import parse_faces
from .geometry.formats import find_format
from .kinds.options import Option
from .runtime.dispatch import evaluate

_INCLUDE_BOUNDARY = Option("include_boundary", False, bool)


def contains_points(
    shapes: Tensor | ArrayLike,
    points: Tensor | ArrayLike,
    *,
    fmt: str | None = None,
    include_boundary: bool = False,
    faces: Any = None,
) -> Any:
    """Return whether each shape contains its point: a point-in-box, point-in-polygon or point-in-cuboid test.

    A polygon may be concave, and contains the points whose winding number is not 0. A shape or a point that is not
    finite gives False.

    Args:
        shapes: Shapes in any format, such as boxes `(..., 4)`.
        points: `(..., 2)`, or `(..., 3)` for a 3-D format. The leading dimensions broadcast with those of `shapes`.
        fmt: The coordinate format, as for `iou`.
        include_boundary: Whether a point exactly on the boundary is inside.
        faces: The faces of the format `"polyhedron"`.

    Returns:
        One boolean per pair, in the broadcast leading shape. The result is NumPy if no argument is a tensor.

    Examples:
        >>> boxes, points = torch.tensor([[0.0, 0, 4, 4], [3, 0, 6, 2]]), torch.tensor([[1.0, 1], [4, 1], [9, 9]])
        >>> ioukit.contains_points(boxes[:, None], points)
        tensor([[ True, False, False],
                [False,  True, False]])
    """
    name, (declared,) = resolve_format(fmt, shapes)
    shape_format = find_format(name)
    operands = [x.detach() for x in prepare_points(declared, points, shape_format)]
    if shape_format.has_faces:
        operands += parse_faces(shape_format, faces).get_tables(operands[0], operands[0])[:3]
    elif faces is not None:
        raise TypeError(f"faces is an option of 'polyhedron'; got the format {name!r}")
    formula = ContainmentFormula(shape_format, bool(_INCLUDE_BOUNDARY.validate_value(include_boundary)))
    return convert_to_input_type(evaluate(formula, operands, ()) > 0, shapes, points)
