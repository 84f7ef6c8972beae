"""The root attributes of a study: its format version, its settings and the software that has written to it."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any, NotRequired, TypedDict

from megamorph import __version__
from megamorph._utils.serialization import from_document, serializable, to_document
from megamorph.anatomy import METHOD_VERSION, check_voxel_size
from megamorph.anatomy.features.registry import DEFAULT_FWHMS_MM, list_default_feature_sets
from megamorph.exceptions import MegamorphError
from megamorph.storage.layout import GROUPS
from megamorph.storage.store import StudyStore, encode_group_metadata, get_metadata_path

FORMAT_VERSION = 2

_ROOT_GROUP = ""
_METADATA_KEY = "megamorph"
_RECORDED_PACKAGES = ("dask", "distributed", "nibabel", "numba", "numpy", "scikit-learn", "scipy")


class SoftwareVersions(TypedDict):
    """The version of the image-processing methods, and of each package that affects results."""

    method: int
    packages: dict[str, str]


class StudyMetadata(TypedDict):
    """The root attributes of a study.

    `settings` is a serialized StudySettings. `software` lists every combination of versions that has written to the
    study. `method` is the version of the image processing that segmented its scans; format 1 lacks it, and implies 1.
    """

    format: int
    method: NotRequired[int]
    settings: dict[str, Any]
    software: list[SoftwareVersions]


@serializable(
    voxel_mm="voxel_mm", fwhms_mm="widths", extra_features="features", site_column="site", defaults_version="defaults"
)
@dataclass(frozen=True)
class StudySettings:
    """The preprocessing settings of a study.

    `extra_features` are stored in addition to the default features at each of the smoothing widths `fwhms_mm`.
    `site_column` is the phenotype that the template's sample is balanced on. `defaults_version` is the method version
    whose default features the study has; only `write_method_version` changes it.
    """

    voxel_mm: float = 1.5
    fwhms_mm: tuple[float, ...] = DEFAULT_FWHMS_MM
    extra_features: tuple[str, ...] = ()
    site_column: str | None = None
    defaults_version: int = field(default=1, compare=False)

    def __post_init__(self) -> None:
        check_voxel_size(self.voxel_mm)
        list_default_feature_sets(self.fwhms_mm)  # Raises if a width is out of range.
        object.__setattr__(self, "voxel_mm", float(self.voxel_mm))
        object.__setattr__(self, "fwhms_mm", tuple(sorted({float(fwhm_mm) for fwhm_mm in self.fwhms_mm})))
        object.__setattr__(self, "extra_features", tuple(sorted(set(self.extra_features))))

    @property
    def default_feature_names(self) -> list[str]:
        return list_default_feature_sets(self.fwhms_mm, self.defaults_version)

    @property
    def feature_names(self) -> list[str]:
        """The names of all features that are stored for each T1 scan."""
        return list(dict.fromkeys([*self.default_feature_names, *self.extra_features]))


@cache
def get_software_versions() -> SoftwareVersions:
    packages = {"megamorph": __version__} | {name: version(name) for name in _RECORDED_PACKAGES}
    return {"method": METHOD_VERSION, "packages": packages}


def contains_study(store: StudyStore) -> bool:
    return _METADATA_KEY in (store.read_attributes(_ROOT_GROUP) or {})


def read_metadata(store: StudyStore) -> StudyMetadata:
    """Return the study's metadata. Raise MegamorphError if there is no study, or its format is too new."""
    metadata: StudyMetadata | None = (store.read_attributes(_ROOT_GROUP) or {}).get(_METADATA_KEY)
    if metadata is None:
        is_file = store.directory and store.directory.is_file()
        hint = "That path is a file, and a study is a directory." if is_file else "`Study.ingest` creates one."
        raise MegamorphError(f"There is no study at {store}. {hint}")
    if metadata["format"] > FORMAT_VERSION:
        raise MegamorphError(
            f"{store} has study format {metadata['format']}, and this version of megamorph reads formats up to "
            f"{FORMAT_VERSION}. Upgrade megamorph."
        )
    return metadata


def read_settings(store: StudyStore) -> StudySettings:
    return from_document(StudySettings, read_metadata(store)["settings"])


def ensure_study(store: StudyStore) -> None:
    """Create a study if `store` is empty. Raise MegamorphError if it contains anything other than a study."""
    if store.is_empty():
        metadata = StudyMetadata(
            format=FORMAT_VERSION,
            method=METHOD_VERSION,
            settings=to_document(StudySettings(defaults_version=METHOD_VERSION)),
            software=[get_software_versions()],
        )
        store.create_object(get_metadata_path(_ROOT_GROUP), encode_group_metadata({_METADATA_KEY: metadata}))
    if not contains_study(store):
        raise MegamorphError(f"{store} is neither empty nor a study. Specify a new directory for the study.")
    read_metadata(store)  # Raises if the format is too new.
    store.create_groups(*GROUPS)


def get_method_version(metadata: StudyMetadata) -> int:
    return metadata.get("method", 1)


def write_method_version(store: StudyStore, method_version: int) -> None:
    """Record the method of the study's scans, if it differs. That makes the image results of any other method stale."""
    metadata = read_metadata(store)
    if get_method_version(metadata) != method_version:
        metadata["format"], metadata["method"] = FORMAT_VERSION, method_version
        metadata["settings"]["defaults"] = method_version
        store.write_attributes(_ROOT_GROUP, {_METADATA_KEY: metadata})


def update_metadata(store: StudyStore, settings: StudySettings) -> None:
    """Store `settings`, and append the current software versions to the study's history if they are new."""
    metadata = read_metadata(store)
    new_versions = [] if get_software_versions() in metadata["software"] else [get_software_versions()]
    if new_versions or settings != from_document(StudySettings, metadata["settings"]):
        metadata["settings"] |= {key: value for key, value in to_document(settings).items() if key != "defaults"}
        metadata["software"] += new_versions
        store.write_attributes(_ROOT_GROUP, {_METADATA_KEY: metadata})
