"""Small, picklable handles to a study's stored images, which let a worker do the reading."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from megamorph._utils.serialization import serializable
from megamorph.geometry import Volume
from megamorph.storage.arrays.values import read_value, write_value
from megamorph.storage.layout import get_image_path, get_registration_path, get_segmentation_path
from megamorph.storage.store import StudyStore

# These modules load Numba, which `status` must not wait for, so the functions that read their classes import them.
if TYPE_CHECKING:
    from megamorph.anatomy.registration.nonlinear import Registration
    from megamorph.anatomy.registration.template import Template
    from megamorph.anatomy.segmentation.tissue_maps import Segmentation


@serializable(t1="t1", mask="mask", tissues="tissues", lesion="lesion")
@dataclass(frozen=True)
class ScanImages:
    """A T1 scan, with the user's intracranial mask, tissue maps and lesion mask if there are any."""

    t1: Volume
    mask: Volume | None = None
    tissues: list[Volume] | None = None
    lesion: Volume | None = None


@dataclass(frozen=True)
class ScanHandle:
    """A reference to one scan's images, segmentation and registration.

    The three hashes identify the expected version of each. Reading any other version raises CorruptDataError.
    """

    store: StudyStore
    row_index: int
    images_digest: str
    segmentation_hash: str = ""
    registration_hash: str = ""

    def write_images(self, images: ScanImages) -> None:
        stored = replace(images, t1=Volume(_downcast_losslessly(images.t1.values), images.t1.grid))
        write_value(self.store, get_image_path(self.row_index), stored, self.images_digest)

    def read_images(self) -> ScanImages:
        stored = read_value(self.store, get_image_path(self.row_index), self.images_digest, ScanImages)
        return replace(stored, t1=Volume(stored.t1.values.astype(np.float32, copy=False), stored.t1.grid))

    def read_segmentation(self) -> Segmentation:
        from megamorph.anatomy.segmentation.tissue_maps import Segmentation

        return read_value(self.store, get_segmentation_path(self.row_index), self.segmentation_hash, Segmentation)

    def read_registration(self) -> Registration:
        from megamorph.anatomy.registration.nonlinear import Registration

        return read_value(self.store, get_registration_path(self.row_index), self.registration_hash, Registration)


@dataclass(frozen=True)
class TemplateHandle:
    """A reference to the template at `path`, with the content hash `digest`."""

    store: StudyStore
    path: str
    digest: str

    def read(self) -> Template:
        """Return the template. A process reads it once and shares the instance, with its cached properties."""
        return _read_cached_template(self)


@lru_cache(maxsize=1)
def _read_cached_template(handle: TemplateHandle) -> Template:
    from megamorph.anatomy.registration.template import Template

    return read_value(handle.store, handle.path, handle.digest, Template)


def _downcast_losslessly(values: np.ndarray) -> np.ndarray:
    """Return `values` as uint16 if that is exact, as it is for most scanners' output, to halve their size."""
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.uint16)
    return integers if np.array_equal(integers, values) else values
