"""The Python API. Each method is a typed call into `megamorph.workflows`, whose modules load at first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from megamorph import workflows
from megamorph._utils.options import expand_method_options
from megamorph._utils.types import ImageLike, Location
from megamorph.storage.snapshot import StudyStatus
from megamorph.storage.store import StudyStore
from megamorph.workflows.analyses.options import (
    CaricatureOptions,
    ChangeOptions,
    ClusterOptions,
    NetworkOptions,
    NormativeOptions,
    VbmOptions,
    WeightMapOptions,
)
from megamorph.workflows.options import (
    AddOptions,
    ExportOptions,
    IngestOptions,
    ParcellateOptions,
    ReportOptions,
    RunOptions,
    SegmentOptions,
    ShardOptions,
    TemplateOptions,
    WarpOptions,
)
from megamorph.workflows.prediction.options import CompareOptions, FitOptions, HarmonizeOptions

if TYPE_CHECKING:
    import xarray as xr

    from megamorph.report.html import Report


class Study:
    """A cohort's scans, phenotypes and all that is computed from them, in a directory or an object store.

    Work runs on `scheduler`, or on `workers` new processes, or else on the current Dask client. With none of these,
    it runs on a local cluster that is sized to this machine.

    Parameters
    ----------
    location : path or URL
        The study. It need not exist yet: `run`, `ingest`, `add` and `merge` create it.
    workers : int, optional
        The number of local worker processes.
    scheduler : str, optional
        The address or scheduler file of a running Dask scheduler.
    """

    def __init__(self, location: Location, *, workers: int | None = None, scheduler: str | None = None) -> None:
        self.context = workflows.StudyContext(location, workers=workers, scheduler=scheduler)

    def __repr__(self) -> str:
        return f"Study({self.store.location!r})"

    @property
    def store(self) -> StudyStore:
        """The storage at the study's location."""
        return self.context.store

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Share one set of workers among the calls inside a `with` block. They start when first needed."""
        with self.context.open_executor():
            yield

    # Processing

    @expand_method_options(RunOptions)
    def run(self, options: RunOptions) -> workflows.RunResult:
        """Run every stage, fit a model for each target, and write the report. With no `source`, resume the study.

        Returns
        -------
        RunResult
            The scans' status, each target's model summary, and the report.
        """
        return workflows.run_study(self.context, options)

    @expand_method_options(IngestOptions)
    def ingest(self, options: IngestOptions) -> None:
        """Add scans, phenotypes or both, creating the study if necessary. Settings that are not given are kept."""
        workflows.ingest_scans(self.context, options)

    @expand_method_options(SegmentOptions)
    def segment(self, options: SegmentOptions) -> None:
        """Align each scan to the atlas, and segment its tissues and intracranial space."""
        workflows.segment_scans(self.context, shard=options.shard, rebuild=options.rebuild)

    @expand_method_options(TemplateOptions)
    def template(self, options: TemplateOptions) -> None:
        """Build the template from a sample of scans and freeze it, or use that of another study or a model."""
        workflows.update_template(self.context, options)

    @expand_method_options(ShardOptions)
    def register(self, options: ShardOptions) -> None:
        """Register each scan to the frozen template, and store its features."""
        workflows.register_scans(self.context, shard=options.shard)

    def kernel(self) -> None:
        """Update the kernel of every stored feature."""
        workflows.update_all_kernels(self.context)

    @expand_method_options(ParcellateOptions)
    def parcellate(self, options: ParcellateOptions) -> workflows.ParcellateResult:
        """Label each registered scan by multi-atlas label fusion. `export` writes the labels and their volumes.

        Returns
        -------
        dict
            The `name`, the numbers of `atlases` and `labels`, the state of the `scans`, and their `cpu_seconds`.
        """
        return workflows.parcellate_scans(self.context, options)

    @expand_method_options(AddOptions)
    def add(self, options: AddOptions) -> workflows.AddResult:
        """Add a feature set, or more scans to one, creating the study if necessary.

        Give one of `measures`, `maps` and `images`. The table's other columns become phenotypes.

        Returns
        -------
        dict
            The set's `name` and `description`, and under `scans` the state of each scan that has a value.
        """
        return workflows.add_feature_set(self.context, options)

    def drop(self, name: str) -> None:
        """Delete the added feature set or the parcellation `name`. The scans and their phenotypes are kept."""
        workflows.drop_feature_set(self.context, name)

    # Contents

    @expand_method_options(ShardOptions)
    def status(self, options: ShardOptions) -> StudyStatus:
        """Return each scan's state with the cause of any failure or flag, and the CPU seconds of each stage."""
        return workflows.get_status(self.context, shard=options.shard)

    @property
    def phenotypes(self) -> pd.DataFrame:
        """Each scan's IDs and phenotypes."""
        return self.context.read_snapshot().phenotypes

    @property
    def dataset(self) -> xr.Dataset:
        """The phenotypes, measures, maps, features and kernels, by scan. Arrays are read only when computed."""
        from megamorph.pipeline.dataset import make_lazy_dataset  # xarray and Dask take a second to import.

        return make_lazy_dataset(self.context.read_snapshot())

    def scan(self, name: str) -> nib.Nifti1Image:
        """Return the study's copy of the T1 scan whose ID is `name`."""
        return workflows.read_scan_image(self.context, name)

    def quality(self) -> pd.DataFrame:
        """Return each scan's state, the reason for it, and its quality metrics."""
        return self.context.read_snapshot().qc_table

    def volumes(self, atlas: ImageLike | None = None) -> pd.DataFrame:
        """Return the volumes of the tissues, the intracranial space and each structure, in millilitres.

        Parameters
        ----------
        atlas : path, URL or nibabel image, optional
            A label image in MNI space. Its regions replace the built-in structures, and have a column for each tissue.

        Returns
        -------
        pandas.DataFrame
            One row for each segmented scan.
        """
        return workflows.compute_volumes(self.context, atlas)

    # Curation

    def include(self, *ids: str, undo: bool = False) -> None:
        """Use scans although they are flagged. An ID that was removed may then be ingested again.

        Parameters
        ----------
        *ids : str
            Scan or participant IDs.
        undo : bool, default False
            Clear the override instead, so that quality control decides again.
        """
        workflows.set_qc_override(self.context, ids, None if undo else "include")

    def exclude(self, *ids: str, undo: bool = False) -> None:
        """Exclude scans from templates and models, and keep their data.

        Parameters
        ----------
        *ids : str
            Scan or participant IDs.
        undo : bool, default False
            Clear the override instead, so that quality control decides again.
        """
        workflows.set_qc_override(self.context, ids, None if undo else "exclude")

    def remove(self, *ids: str) -> list[str]:
        """Delete the data of these scans or participants, block their IDs, and return the deleted scans' IDs.

        Stored results that include them are deleted, and a template that includes them becomes stale.
        """
        return workflows.withdraw_scans(self.context, ids)

    def verify(self) -> list[workflows.DamagedItem]:
        """Check every stored array against its record, and return the damaged ones. The next run recomputes them."""
        return workflows.find_damaged_data(self.context)

    def merge(self, *sources: Location) -> None:
        """Add the features and phenotypes of the `sources`, which share one template, and update the kernels."""
        workflows.merge_studies(self.context, sources)

    # Models

    @expand_method_options(FitOptions)
    def fit(self, options: FitOptions) -> workflows.Fit:
        """Validate a model of a column, refit it on all rows outside any test set, and store the result for the report.

        Returns
        -------
        Fit
            The summary, the out-of-sample predictions and the final model.
        """
        return workflows.fit_model(self.context, options)

    @expand_method_options(CompareOptions)
    def compare(self, options: CompareOptions) -> pd.DataFrame:
        """Validate several models on the same scans and folds.

        Returns
        -------
        pandas.DataFrame
            Each model's metrics, and its paired difference from the first model. `attrs` describes the cohort.
        """
        comparison = workflows.compare_models(self.context, options)
        comparison.table.attrs = dict(comparison.summary.items())
        return comparison.table

    @expand_method_options(HarmonizeOptions)
    def harmonise(self, options: HarmonizeOptions) -> list[str]:
        """Write features in their own units, with the site effects removed by ComBat.

        ComBat is fitted on all rows, or on the `controls`. For prediction use `fit(harmonise=True)` instead, which
        fits it inside each fold.

        Returns
        -------
        list of str
            The files: `<ID>_<set>.nii.gz` for images, `<ID>_<mesh>_<set>.func.gii` for vertexwise measures, and
            `<set>.tsv` for other features.
        """
        return workflows.harmonize_features(self.context, options)

    # Analyses

    @expand_method_options(VbmOptions)
    def vbm(self, options: VbmOptions) -> workflows.AnalysisResult:
        """Test a column, or a contrast of a formula's terms, at every voxel, and correct by permutation.

        Returns
        -------
        AnalysisResult
            The statistic maps, the corrected p-values and the table of peaks.
        """
        return workflows.run_vbm(self.context, options)

    @expand_method_options(WeightMapOptions)
    def weights(self, options: WeightMapOptions) -> workflows.AnalysisResult:
        """Fit a linear model as `fit` does, and map its weights and activation patterns, or COMPARE's regions.

        Returns
        -------
        AnalysisResult
            The maps, with their stability over folds.
        """
        return workflows.map_weights(self.context, options)

    @expand_method_options(CaricatureOptions)
    def caricature(self, options: CaricatureOptions) -> workflows.AnalysisResult:
        """Deform the template until a model of shape predicts each value in `at`, or along the principal `modes`.

        Returns
        -------
        AnalysisResult
            The deformed templates and the animation.
        """
        return workflows.make_caricature(self.context, options)

    @expand_method_options(NetworkOptions)
    def network(self, options: NetworkOptions) -> workflows.AnalysisResult:
        """Find the regions, by default of grey matter, whose states together predict clinical variables.

        Returns
        -------
        AnalysisResult
            The regions and the network.
        """
        return workflows.find_network(self.context, options)

    @expand_method_options(ClusterOptions)
    def cluster(self, options: ClusterOptions) -> workflows.AnalysisResult:
        """Search for subgroups among the rows that are not controls, adjusting for age and sex where known.

        Returns
        -------
        AnalysisResult
            Each scan's cluster, and the evidence for the number of clusters.
        """
        return workflows.find_subgroups(self.context, options)

    @expand_method_options(NormativeOptions)
    def normative(self, options: NormativeOptions) -> workflows.AnalysisResult:
        """Model the controls by age, sex and site, and score every scan. The z-maps are written to `out`/z.

        Returns
        -------
        AnalysisResult
            Each scan's scores, and the group maps.
        """
        return workflows.fit_normative_model(self.context, options)

    @expand_method_options(ChangeOptions)
    def change(self, options: ChangeOptions) -> workflows.AnalysisResult:
        """Measure the yearly change of each participant with several visits, and store it as features.

        The features include `change`. Each participant's map is written to `out`/people.

        Returns
        -------
        AnalysisResult
            Each participant's rates of change, and the group maps.
        """
        return workflows.measure_change(self.context, options)

    # Reports and exports

    @expand_method_options(ReportOptions)
    def report(self, options: ReportOptions) -> Report:
        """Write one HTML file on the cohort, its quality and every stored result.

        Returns
        -------
        Report
            An object that can be used as the file's path, and that displays itself in a notebook.
        """
        return workflows.write_report(self.context, options)

    @expand_method_options(ExportOptions)
    def export(self, options: ExportOptions) -> list[str]:
        """Write images or a table to a directory.

        Returns
        -------
        list of str
            The files' locations.
        """
        return workflows.export_data(self.context, options)

    @expand_method_options(WarpOptions)
    def warp(self, options: WarpOptions) -> nib.Nifti1Image:
        """Warp an image between a scan, the template and MNI space.

        Returns
        -------
        nibabel.Nifti1Image
            The image in the `target` space.
        """
        return workflows.warp_image(self.context, options)

    def mni_coordinates(self, points: ArrayLike) -> np.ndarray:
        """Convert `points`, of shape (N, 3) in millimetres, from the template's space to MNI space."""
        return workflows.transform_to_mni(self.context, points)
