"""The result of an analysis: what it returns, writes to a directory, and stores for the report."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import nibabel as nib
import numpy as np
import pandas as pd

from megamorph._utils.types import Location
from megamorph.exceptions import MegamorphError
from megamorph.geometry import Volume
from megamorph.io.files import open_output_file, write_file
from megamorph.io.images.gifti import to_gifti_surface, to_gifti_values
from megamorph.io.images.write import save_image, to_nifti_image
from megamorph.io.object_store import ObjectStore
from megamorph.io.paths import is_url, join_location
from megamorph.io.tables.identifiers import to_file_stem
from megamorph.io.tables.write import write_table
from megamorph.report.plotting.maps import plot_slice_mosaic
from megamorph.report.plotting.surfaces import plot_vertex_maps
from megamorph.report.schema import StoredAnalysis, StoredFigure, StoredMap, StoredTable
from megamorph.stats.masker import SpatialMap, VertexMap
from megamorph.storage.model_file import check_model_destination
from megamorph.workflows.analyses.cohort_maps import CohortMaps
from megamorph.workflows.cohort.naming import remove_where_clause
from megamorph.workflows.cohort.persistence import store_result
from megamorph.workflows.context import StudyContext
from megamorph.workflows.files import OutputGuard, identify_study
from megamorph.workflows.prediction.model_content import ModelContent
from megamorph.workflows.prediction.saved_model import Model, build_model

# An analysis replaces its earlier outputs if these options, which state its question, are unchanged.
_IDENTIFYING_OPTIONS = ("target", "formula", "contrast", "modes", "features", "where")
_MAX_REPORTED_ROWS = 200
# The number of scans whose mean is the background of maps that are not in template space.
_BACKGROUND_SCAN_COUNT = 100
# Only paths of this form are deleted, whatever the manifest of an output directory lists.
_OUTPUT_FILE_PATTERN = re.compile(r"(z/|people/)?[^/\\]+\.(nii\.gz|gii|tsv|png|gif)")


class OutputOptions(Protocol):
    """The options of any analysis."""

    @property
    def out(self) -> Location | None: ...

    @property
    def overwrite(self) -> bool: ...


@dataclass(repr=False)
class AnalysisResult:
    """The maps, tables, figures and summary of an analysis.

    Attributes
    ----------
    command : str
        The name of the analysis, such as "vbm".
    title : str
        The title, which includes each option that is not the default.
    excluded : dict of str to str
        The reason why each scan was excluded, by scan ID.
    background : Volume or None
        The anatomical image behind the maps, or None if the features are not images.
    min_group_size : int
        The smallest number of participants that any map or figure describes.
    summary : list of str
        The findings, in sentences.
    method : str
        A paragraph for the methods section of a paper.
    statistics : dict
        The main values, as `--json` prints them.
    maps : dict of str to nibabel.Nifti1Image
        The maps, by the stems of their file names.
    vertex_maps : dict of str to nibabel.GiftiImage
        The maps of vertexwise features, by the stems of their file names.
    meshes : dict of str to nibabel.GiftiImage
        The surfaces of those maps in MNI space, by the first part of the maps' names.
    tables : dict of str to pandas.DataFrame
        The tables, by the stems of their file names.
    figures : dict of str to bytes
        The encoded figures, by file name.
    model : Model or None
        The normative or cluster model, for new scans.
    participant_map_paths : list of str
        The maps of single scans that were written to `out`.
    failed_scans : list of str
        The scans whose image processing failed during the analysis.
    """

    command: str
    title: str
    excluded: dict[str, str]
    background: Volume | None
    min_group_size: int
    summary: list[str] = field(default_factory=list)
    method: str = ""
    statistics: dict[str, object] = field(default_factory=dict)
    maps: dict[str, nib.Nifti1Image] = field(default_factory=dict)
    vertex_maps: dict[str, nib.GiftiImage] = field(default_factory=dict)
    meshes: dict[str, nib.GiftiImage] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, bytes] = field(default_factory=dict)
    model: Model | None = None
    participant_map_paths: list[str] = field(default_factory=list)
    failed_scans: list[str] = field(default_factory=list)
    _origin: tuple[ObjectStore, OutputOptions] = field(init=False)

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.summary])

    def to_document(self) -> dict[str, object]:
        """Return the title, summary, statistics and exclusions.

        Returns
        -------
        dict
            The object that `--json` prints.
        """
        return {"title": self.title, "summary": self.summary, **self.statistics, "left_out": self.excluded}

    def write(self, folder: Location, *, overwrite: bool = False) -> None:
        """Write the maps as NIfTI or GIFTI files, the tables as TSV files, the figures, and `summary.txt`.

        Other files from an earlier run of the same command are deleted, so that they cannot be mistaken for part of
        this result.

        Parameters
        ----------
        folder : str or path-like
            The path or URL of the output directory.
        overwrite : bool, default False
            Whether to replace files other than the unmodified outputs of the same analysis of the same study.
        """
        images = self.maps | ({} if self.background is None else {"background": to_nifti_image(self.background)})
        tables = self.tables | {"left_out": pd.DataFrame(self.excluded.items(), columns=["id", "reason"])}
        summary_text = "\n\n".join([self.title, "\n".join(self.summary), self.method]) + "\n"
        image_files = {f"{name}.nii.gz": image for name, image in images.items()}
        table_files = {f"{to_file_stem(name)}.tsv": table for name, table in tables.items()}
        other_files = {to_file_stem(name): data for name, data in self.figures.items()}
        other_files |= {f"{name}.func.gii": image.to_bytes() for name, image in self.vertex_maps.items()}
        other_files |= {f"{name}.surf.gii": image.to_bytes() for name, image in self.meshes.items()}
        other_files["summary.txt"] = summary_text.encode()

        file_names = [*image_files, *table_files, *other_files]
        guard = replace(_make_guard(*self._origin, folder), names=file_names, overwrite=overwrite)
        with guard.protect():
            self._replace_manifest(guard)
            for name, image in image_files.items():
                save_image(image, join_location(folder, name))
            for name, table in table_files.items():
                with open_output_file(join_location(folder, name)) as temporary_path:
                    write_table(table, temporary_path)
            for name, data in other_files.items():
                write_file(join_location(folder, name), data)

    def _replace_manifest(self, guard: OutputGuard) -> None:
        """Record this result's files in the directory, and delete the other files that the previous record lists."""
        store = ObjectStore(guard.directory)
        manifest_path, prefix = f".megamorph-{self.command}", f"{store.location}/"
        participant_maps = {path.removeprefix(prefix) for path in self.participant_map_paths if path.startswith(prefix)}
        current_paths = {*guard.names, *participant_maps}
        stale_paths = {*(store.read_object(manifest_path) or b"").decode().splitlines()} - current_paths
        if not guard.overwrite:
            stale_paths = replace(guard, names=list(stale_paths)).list_own_files()
        for path in stale_paths:
            if _OUTPUT_FILE_PATTERN.fullmatch(path):
                store.delete_object(path)
        store.write_object(manifest_path, "\n".join(sorted(current_paths)).encode())


class ResultBuilder:
    """An `AnalysisResult` under construction, together with the parts of it that the study's report shows."""

    def __init__(self, maps: CohortMaps, command: str, title: str) -> None:
        self.result = AnalysisResult(command, title, maps.cohort.excluded, _load_background(maps), len(maps.cohort))
        self._maps = maps
        self._report_tables: list[StoredTable] = []
        self._report_maps: list[StoredMap] = []
        self._report_figures: list[StoredFigure] = []

    def add_summary(self, *sentences: str) -> None:
        self.result.summary += sentences

    def add_maps(self, suffix: str, images: Mapping[str, SpatialMap]) -> None:
        """Add each image as the file `<name>_<suffix>.nii.gz`, or `.func.gii` if it is on a mesh."""
        for name, image in images.items():
            stem = to_file_stem(f"{name}_{suffix}")
            if isinstance(image, VertexMap):
                self.result.vertex_maps[stem] = to_gifti_values(image.mesh_name, image.values)
                self.result.meshes[image.mesh_name] = to_gifti_surface(image.mesh_name, image.mesh)
            else:
                self.result.maps[stem] = to_nifti_image(image)

    def add_table(
        self, name: str, table: pd.DataFrame, caption: str | None = None, *, is_private: bool = False
    ) -> None:
        """Add a table. The report shows it if it has a caption, and the shareable report only if it is not private."""
        self.result.tables[name] = table
        if caption:
            frame = table.head(_MAX_REPORTED_ROWS)
            self._report_tables.append(StoredTable(name=name, caption=caption, frame=frame, individual=is_private))

    def add_figure(self, file_name: str, content: bytes, caption: str) -> None:
        self.result.figures[file_name] = content
        name, _, extension = file_name.rpartition(".")
        data = np.frombuffer(content, np.uint8)
        self._report_figures.append(StoredFigure(name=name, caption=caption, format=extension, data=data))

    def add_overlay(self, name: str, maps: Mapping[str, SpatialMap], caption: str, *, unit: str | None) -> None:
        """Show maps in a figure, and images also in the report's viewer. Zero is transparent; labels have no `unit`."""
        if vertex_maps := [each for each in maps.values() if isinstance(each, VertexMap)]:
            self.add_figure(f"{name}.png", plot_vertex_maps(vertex_maps, unit), caption)
        images = {channel: each for channel, each in maps.items() if isinstance(each, Volume)}
        if not images or self.result.background is None:
            return
        figure = plot_slice_mosaic(images, self.result.background, unit)
        self.add_figure(f"{name}.png", figure, f"{caption} The left of the brain is on the left.")
        for channel, image in images.items():
            if image.values.any():
                title = (name if channel in name else f"{channel} {name}").replace("_", " ")
                self._report_maps.append(StoredMap(name=title, caption=caption, volume=image, labels=unit is None))

    def finish(
        self,
        options: OutputOptions,
        *,
        method: str,
        statistics: Mapping[str, object],
        messages: Sequence[str] = (),
        model_content: ModelContent | None = None,
        model_location: Location | None = None,
    ) -> AnalysisResult:
        """Complete the result, write its files, and store it for the report in place of any with the same title.

        The summary ends with the cohort's messages and then `messages`.
        """
        result, cohort = self.result, self._maps.cohort
        result._origin = (cohort.snapshot.store, options)
        self.add_summary(*cohort.messages, *messages)
        result.method, result.statistics = method, {"n": len(cohort), **statistics}
        if model_content is not None:
            metadata = {"analysis": remove_where_clause(result.title), "site": cohort.covariates.site}
            result.model = build_model(cohort.snapshot, model_content, {**metadata, **result.statistics})
            if model_location is not None:
                result.model.save(model_location, overwrite=options.overwrite)
        if options.out is not None:
            result.write(options.out, overwrite=options.overwrite)
        stored = StoredAnalysis(
            title=result.title,
            summary=result.summary,
            method=result.method,
            left_out=result.excluded,
            smallest_group=result.min_group_size,
            tables=self._report_tables,
            maps=self._report_maps,
            figures=self._report_figures,
            background=None if self._maps.feature_set.is_on_template else result.background,
        )
        store_result(cohort, "analysis", result.title, stored)
        return result


def _load_background(maps: CohortMaps) -> Volume | None:
    if maps.masker.grid is None:
        return None
    if maps.feature_set.is_on_template:
        return maps.cohort.snapshot.read_template().get_tissue_map("t1")
    (mean_image,) = maps.masker.to_volumes(
        maps.matrix.serial_copy.select_rows(slice(_BACKGROUND_SCAN_COUNT)).compute_moments()[0]
    ).values()
    return mean_image


def check_destinations(context: StudyContext, options: OutputOptions, model_location: Location | None = None) -> None:
    """Raise if the results could not be written. Analyses call this before they compute anything."""
    if model_location is not None:
        check_model_destination(model_location, {"model": None}, overwrite=options.overwrite)
    if options.out is None:
        return
    if not is_url(options.out):
        path = Path(options.out)
        existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise MegamorphError(f"Cannot write to `out` {str(path)!r}: {existing} is not a writable directory.")
    replace(_make_guard(context.store, options, options.out), names=["summary.txt", "left_out.tsv"]).check()


def protect_participant_maps(
    context: StudyContext, options: OutputOptions, subdirectory: str
) -> AbstractContextManager[None]:
    """Guard the maps that workers write to `subdirectory` of any output directory."""
    if options.out is None:
        return nullcontext()
    patterns = [f"{subdirectory}/*.nii.gz", f"{subdirectory}/*.func.gii"]
    return replace(_make_guard(context.store, options, options.out), patterns=patterns).protect()


def _make_guard(study: ObjectStore, options: OutputOptions, directory: Location) -> OutputGuard:
    """Return a guard, as yet of no files, for the outputs of one analysis of one study."""
    question = [getattr(options, name, None) or None for name in _IDENTIFYING_OPTIONS]
    command = [type(options).__name__, identify_study(study, directory), *question]
    return OutputGuard(directory, command, overwrite=options.overwrite)
