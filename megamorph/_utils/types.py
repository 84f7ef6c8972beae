"""Type aliases for the locations and images that users pass. Importing them loads no third-party library."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage

# A local path or a URL.
type Location = str | os.PathLike[str]
# An image file, or an image in memory.
type ImageLike = Location | SpatialImage
# A table, a dataset directory, or several image files.
type InputSource = Location | Sequence[Location]
