"""An image file with its objects."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from .messages import escape_unprintable

_TRANSPOSING_ORIENTATIONS = {5, 6, 7, 8}  # the EXIF orientations that swap width and height


class AnnotatedImage(NamedTuple):
    """One image of a dataset.

    Attributes:
        path: The image file.
        size: Its width and height, after the EXIF orientation is applied.
        objects: A target of `average_precision`. Its `boxes` are in pixels, as `xyxy` or as polygons.
        file_format: That of its annotation file, as in `Annotations`, or None if it has none.
    """

    path: Path
    size: tuple[int, int]
    objects: dict[str, NDArray[Any]]
    file_format: str | None = None

    @property
    def coordinate_scale(self) -> NDArray[np.float64]:
        """The image's width for each x coordinate of one shape, and its height for each y coordinate."""
        return np.resize(np.array(self.size, np.float64), self.objects["boxes"].shape[1:])

    def replace_boxes(self, boxes: NDArray[np.float64]) -> Self:
        return self._replace(objects=self.objects | {"boxes": boxes})

    def select_objects(self, mask: NDArray[np.bool_]) -> Self:
        return self._replace(objects={key: values[mask] for key, values in self.objects.items()})

    def check_size(self, declared_size: tuple[float, float] | None, annotation_path: Path) -> None:
        """Raise `ValueError` if the file `annotation_path` has a `declared_size` that is not the image's size.

        The annotations of a resized or rotated image would otherwise be used without an error.
        """
        if declared_size and declared_size != self.size:
            declared, actual = ("{:g} x {:g}".format(*size) for size in (declared_size, self.size))
            raise ValueError(f"{annotation_path} annotates an image of {declared}, but {self.path} is {actual}")

    def load_pixels(self) -> Image.Image:
        """Return the decoded RGB image, with its EXIF orientation applied."""
        with Image.open(self.path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the image `path`, after its EXIF orientation is applied."""
    try:
        with Image.open(path) as image:
            # The base class reads only the header. The override for PNG would decode the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            return (image.height, image.width) if orientation in _TRANSPOSING_ORIENTATIONS else image.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:  # few of Pillow's messages name the file
        raise ValueError(f"{escape_unprintable(path)} cannot be read as an image: {error}") from None
