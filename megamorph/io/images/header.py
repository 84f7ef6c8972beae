"""Reading and validation of an image's shape and voxel-to-world affine, without reading its voxels."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from megamorph.exceptions import MegamorphError, ScanError
from megamorph.geometry import Grid
from megamorph.io.images.formats import get_image_stem, get_paired_file, is_mgh

MAX_VOXELS = 300_000_000
FIELD_OF_VIEW_RANGE_MM = (20, 1500)
DIFFERENT_FORMS_WARNING = "the qform and the sform differ; the sform was used"

_MM_PER_NIFTI_UNIT = {1: 1000.0, 3: 0.001}  # Meters and microns. The other codes mean millimeters or unset.
_AFFINE_TOLERANCE_MM = 0.1
_SCALE_TOLERANCE = 0.005
_ITK_SFORM_TOLERANCE = 1e-3
_SCANNER_SPACE_CODE = 1
_TEMPLATE_SPACE_CODES = (3, 4, 5)  # Talairach, MNI 152 and any other template.
_MGH_ORIENTATION_FLAG_BYTES = slice(28, 30)
_NIFTI_CLASSES = (nib.Nifti1Image, nib.Nifti1Pair, nib.Nifti2Image, nib.Nifti2Pair)

# nibabel's image classes share no type that declares the attributes used here.
type _NibabelImage = Any


@dataclass(frozen=True)
class ImageHeader:
    """A lazily loaded image, its grid in millimeters, and warnings about how the header was interpreted."""

    image: _NibabelImage
    grid: Grid
    warnings: list[str]


def parse_orientation(orientation: str) -> np.ndarray:
    """Convert axis codes such as "LAS" to a matrix whose columns are the directions of the voxel axes."""
    letters = orientation.upper()
    world_axes = ["RLAPSI".find(letter) // 2 for letter in letters]
    if sorted(world_axes) != [0, 1, 2]:
        raise MegamorphError(
            f"`orientation` must be three letters, such as RAS or LAS; got {orientation!r}. "
            "Use one of R/L, one of A/P and one of S/I, for the direction of each voxel axis"
        )
    return np.eye(3)[:, world_axes] * [1 if letter in "RAS" else -1 for letter in letters]


def read_image_header(path: Path, orientation: str | None = None, *, is_native: bool = True) -> ImageHeader:
    """Read the header of a local file. `orientation` applies only if the file does not specify one.

    If `is_native`, the image is in a participant's own space, and an sform that scales it to a template is not applied.
    Call this within `open_image`, which adds the file's name to errors and converts those of nibabel.
    """
    directions = parse_orientation(orientation) if orientation else None
    image = _load_image(path)
    shape = _get_spatial_shape(image)
    warnings: list[str] = []
    affine = _get_stored_affine(image, warnings, is_native=is_native)
    if affine is None:
        if directions is None:
            raise ScanError(
                "the file does not specify which side is left; set `orientation` to the directions of its voxel "
                "axes, such as RAS or LAS"
            )
        matrix = directions * (*image.header.get_zooms(), 1.0)[:3]
        affine = nib.affines.from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)
        warnings.append(f"the file has no orientation, so {orientation} was used")
    if not _is_invertible(affine):
        raise ScanError("the voxel sizes or axis directions in the header are zero or not finite")
    scale = _get_mm_per_unit(image)
    if scale != 1:
        warnings.append("lengths were converted to millimetres")
    return ImageHeader(image, Grid(shape, np.diag([scale, scale, scale, 1]) @ affine), warnings)


def compute_itk_correction(header: ImageHeader, grid: Grid) -> np.ndarray | None:
    """Return the affine from the world coordinates of `grid` to ITK's for the same voxels, or None if they agree.

    ITK reads the qform, unless the sform is in scanner space and has no shear. Its voxel sizes are always pixdim.
    """
    image = header.image
    if not isinstance(image, nib.Nifti1Pair) or not image.header["qform_code"]:
        return None
    sform, sform_code = image.header.get_sform(), image.header["sform_code"]
    directions = sform[:3, :3] / np.maximum(nib.affines.voxel_sizes(sform), np.finfo(float).tiny)
    sform[:3, :3] = directions * image.header["pixdim"][1:4]
    is_rotation = np.allclose(directions.T @ directions, np.eye(3), atol=_ITK_SFORM_TOLERANCE)
    scale = _get_mm_per_unit(image)
    affine = sform if sform_code == _SCANNER_SPACE_CODE and is_rotation else image.header.get_qform()
    affine = np.diag([scale, scale, scale, 1]) @ affine
    if _compute_max_offset(affine, grid.affine, grid.shape) > _AFFINE_TOLERANCE_MM:
        return np.asarray(affine @ np.linalg.inv(grid.affine))
    return None


def check_head_extent(grid: Grid) -> None:
    """Raise ScanError unless `grid` is three-dimensional and about the size of a head."""
    extent_mm = grid.extent_mm
    min_mm, max_mm = FIELD_OF_VIEW_RANGE_MM
    if min(grid.shape) == 1:
        raise ScanError(f"the shape {grid.shape} is a single slice, not a 3D scan")
    if not min_mm <= extent_mm.max() <= max_mm:
        raise ScanError(
            f"the field of view is {' x '.join(f'{length:.4g}' for length in extent_mm)} mm, which is not the size of "
            "a head; check the voxel sizes and units in the header"
        )


def load_mgh_image(path: Path) -> _NibabelImage:
    """Load an MGH or MGZ file lazily. nibabel's own loader leaves the file open, which emits a ResourceWarning."""
    with ImageOpener(str(path)) as stream:
        header = nib.MGHImage.header_class.from_fileobj(stream)
    file_map = nib.MGHImage.make_file_map({"image": str(path)})
    return nib.MGHImage(ArrayProxy(str(path), header), header.get_affine(), header, file_map=file_map)


def _load_image(path: Path) -> _NibabelImage:
    if path.is_dir():
        raise ScanError("this is a directory, not an image")
    _check_readable(path, "the file")
    if get_image_stem(path.name) is None:
        raise ScanError("not a NIfTI, MGZ, MINC, Analyze or DICOM file")
    if paired_name := get_paired_file(path.name):
        _check_readable(path.with_name(paired_name), f"its paired file {paired_name}")
    if nib.Minc2Image.path_maybe_image(path)[0] and not find_spec("h5py"):
        raise ScanError(
            "reading MINC 2 requires h5py, which is not installed. Run 'pip install h5py' (on Python 3.14 if h5py has "
            "no build for this version), or convert the file to NIfTI with mnc2nii"
        )
    if is_mgh(path.name):
        return load_mgh_image(path)
    nifti_class = next((candidate for candidate in _NIFTI_CLASSES if candidate.path_maybe_image(path)[0]), None)
    return _load_nifti_image(path, nifti_class) if nifti_class else nib.load(path)


def _load_nifti_image(path: Path, image_class: Any) -> _NibabelImage:
    """Load a NIfTI file lazily, without its header extensions. nibabel's loader reads them, and each may be 2 GB."""
    file_map = image_class.filespec_to_file_map(path)
    with ImageOpener(file_map.get("header", file_map["image"]).filename) as stream:
        header = image_class.header_class(stream.read(image_class.header_class.sizeof_hdr))
    return image_class(ArrayProxy(file_map["image"].filename, header), None, header, file_map=file_map)


def _check_readable(path: Path, description: str) -> None:
    """Distinguish a missing file from a denied one: nibabel reports both as an unknown file type."""
    try:
        path.open("rb").close()
    except FileNotFoundError, NotADirectoryError:
        raise ScanError(f"{description} is missing") from None
    except OSError as error:
        raise ScanError(f"{description} cannot be accessed: {error.strerror}") from None


def _get_spatial_shape(image: _NibabelImage) -> tuple[int, int, int]:
    """Return the 3D shape, or raise unless the image is one real-valued volume within the size limit."""
    shape = tuple(int(length) for length in image.shape)
    if len(shape) < 2 or min(shape) < 1:
        raise ScanError(f"the shape {shape} is not that of an image")
    if (n_volumes := math.prod(shape[3:])) > 1:
        raise ScanError(f"the shape {shape} contains {n_volumes} volumes; a single 3D image is required")
    if math.prod(shape) > MAX_VOXELS:
        raise ScanError(f"the shape {shape} exceeds the limit of {MAX_VOXELS:,} voxels")
    if image.get_data_dtype().kind not in "iuf":
        raise ScanError("the voxels are RGB or complex values; a magnitude image is required")
    return shape[0], shape[1], (*shape, 1)[2]


def _get_stored_affine(image: _NibabelImage, warnings: list[str], *, is_native: bool) -> np.ndarray | None:
    """Return the affine that the file specifies, or None where nibabel would substitute a default."""
    if isinstance(image, nib.Nifti1Pair):
        return _select_nifti_affine(image, warnings, is_native=is_native)
    if isinstance(image, nib.AnalyzeImage):
        from scipy.io import whosmat  # It is slow to import, and only Analyze needs it.

        # SPM's sidecar may have the matrices "M" and "mat", and only "mat" includes the left-right flip.
        sidecar = Path(str(image.file_map["mat"].filename))
        if not (sidecar.is_file() and any(name == "mat" for name, *_ in whosmat(sidecar))):
            return None
    if isinstance(image, nib.MGHImage):
        with ImageOpener(str(image.get_filename())) as stream:  # nibabel overwrites this flag when it loads the file.
            flag = stream.read(_MGH_ORIENTATION_FLAG_BYTES.stop)[_MGH_ORIENTATION_FLAG_BYTES]
        if int.from_bytes(flag, "big", signed=True) <= 0:  # FreeSurfer writes -1, and other programs 0.
            return None
    return np.asarray(image.affine)


def _select_nifti_affine(image: _NibabelImage, warnings: list[str], *, is_native: bool) -> np.ndarray | None:
    """Return the sform if it is usable, or else the qform. Raise if they disagree about left and right."""
    sform: np.ndarray | None = image.header.get_sform(coded=True)[0]
    qform: np.ndarray | None = image.header.get_qform(coded=True)[0]
    if sform is None:
        return qform
    sform_code = int(image.header["sform_code"])
    is_scaled = is_native and _is_scaled(sform, image.header["pixdim"][1:4])
    if qform is None:
        if is_scaled and sform_code in _TEMPLATE_SPACE_CODES:
            warnings.append("the sform is scaled to a template; the header's voxel sizes were used")
            return np.asarray(nib.affines.rescale_affine(sform, (*image.shape, 1)[:3], image.header["pixdim"][1:4]))
        return sform
    if not _is_invertible(sform):
        warnings.append("the sform is not invertible; the qform was used")
        return qform
    if np.linalg.det(sform) * np.linalg.det(qform) < 0:
        raise ScanError("the qform and the sform differ in handedness, so left and right are unknown; fix the header")
    if is_scaled and (sform_code != _SCANNER_SPACE_CODE or image.header["qform_code"] == _SCANNER_SPACE_CODE):
        warnings.append("the sform scales the image, as to a template; the qform was used, so that volumes are native")
        return qform
    if _compute_max_offset(sform, qform, image.shape) * _get_mm_per_unit(image) > _AFFINE_TOLERANCE_MM:
        warnings.append(DIFFERENT_FORMS_WARNING)
    return sform


def _is_scaled(affine: np.ndarray, voxel_sizes: np.ndarray) -> bool:
    """Return whether `affine` changes the voxels' size. A gantry tilt changes only their edges or only their volume."""
    if not (_is_invertible(affine) and np.isfinite(voxel_sizes).all() and (voxel_sizes > 0).all()):
        return False
    matrix = affine[:3, :3] / voxel_sizes
    edge_error = np.abs(np.linalg.norm(matrix, axis=0) - 1).max()
    return bool(min(edge_error, abs(abs(np.linalg.det(matrix)) - 1)) > _SCALE_TOLERANCE)


def _compute_max_offset(first_affine: np.ndarray, second_affine: np.ndarray, shape: tuple[int, ...]) -> float:
    return float((np.abs(first_affine - second_affine) @ [*(*shape, 1)[:3], 1]).max())


def _get_mm_per_unit(image: _NibabelImage) -> float:
    if not isinstance(image, nib.Nifti1Pair):
        return 1.0
    return _MM_PER_NIFTI_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)


def _is_invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3], rtol=1e-4) == 3)
