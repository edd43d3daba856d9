"""One rectangle in the coordinate frame of another."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class RelativePose(NamedTuple):
    """Two rectangles, in the frame where the reference one is axis-aligned and centered at the origin.

    The other one is centered at (`x`, `y`), with its width along (`cos`, `sin`).
    """

    half_w: Tensor
    half_h: Tensor
    x: Tensor
    y: Tensor
    cos: Tensor
    sin: Tensor
    other_half_w: Tensor
    other_half_h: Tensor

    def invert(self) -> "RelativePose":
        """Return the same pair with the other rectangle as the reference."""
        x, y = self.x * self.cos + self.y * self.sin, self.y * self.cos - self.x * self.sin
        return RelativePose(self.other_half_w, self.other_half_h, -x, -y, self.cos, -self.sin, self.half_w, self.half_h)

    def map_half_sizes(self, function: Callable[[Tensor], Tensor]) -> "RelativePose":
        """Return the pose with `function` applied to each of the four half-sizes."""
        return self._replace(
            half_w=function(self.half_w),
            half_h=function(self.half_h),
            other_half_w=function(self.other_half_w),
            other_half_h=function(self.other_half_h),
        )

    def compute_other_corners(self) -> list[tuple[Tensor, Tensor]]:
        """Return the other rectangle's corners, counterclockwise with y up, from (+w/2, -h/2) in its own frame."""
        ux, uy = self.other_half_w * self.cos, self.other_half_w * self.sin
        vx, vy = -self.other_half_h * self.sin, self.other_half_h * self.cos
        offsets = (ux - vx, uy - vy), (ux + vx, uy + vy)
        return [(self.x + x, self.y + y) for x, y in offsets] + [(self.x - x, self.y - y) for x, y in offsets]

    def project_on_axes(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return, for the x and the y axis: the reference's half-length, the other's center, and its half-length."""
        cos, sin = self.cos.abs(), self.sin.abs()
        return [
            (self.half_w, self.x, self.other_half_w * cos + self.other_half_h * sin),
            (self.half_h, self.y, self.other_half_w * sin + self.other_half_h * cos),
        ]
