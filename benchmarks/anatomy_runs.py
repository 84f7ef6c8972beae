"""Execution of megamorph and its peers on sets of scans. Each run happens once, however many benchmarks request it."""

import importlib
import json
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from measurement import run_command, run_megamorph
from nibabel.processing import resample_from_to

from megamorph.geometry import Grid, Volume
from megamorph.geometry.interpolation import resample_volume
from megamorph.geometry.simd import pad_to_float4
from megamorph.storage.layout import STAGES


@dataclass(frozen=True)
class ProcessedStudy:
    """A study after some stages, with each scan's state, and each stage's CPU seconds per scan and peak memory."""

    path: Path
    scans: list[dict[str, str]]
    seconds: dict[str, float]
    peak_mb: dict[str, float]

    def export_maps(self, kind: str) -> Path:
        """Export maps of one kind unless they exist, and return their directory."""
        directory = self.path.with_suffix(f".{kind}")
        if not directory.exists():
            run_megamorph("export", self.path, kind, directory, "--workers", 1)
        return directory


def read_processed_study(path: Path, peak_mb: dict[str, float]) -> ProcessedStudy:
    status = json.loads(run_megamorph("status", path, "--json").stdout)
    seconds = {stage: total / len(status["scans"]) for stage, total in status["cpu_seconds"].items()}
    return ProcessedStudy(path, status["scans"], seconds, peak_mb)


class BenchmarkRunner:
    """A queue that runs `job_count` commands at a time in the order of submission, and memoizes their results."""

    def __init__(
        self,
        *,
        data_directory: Path,
        scripts_directory: Path,
        work_directory: Path,
        peer_python: Path | None,
        max_scans: int | None,
        job_count: int,
    ) -> None:
        self.data_directory = data_directory
        self.scripts_directory = scripts_directory
        self.work_directory = work_directory
        self.peer_python = peer_python
        self.max_scans = max_scans
        self._pool = ThreadPoolExecutor(job_count)
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Any]] = {}

    def submit[T](self, function: Callable[..., T], *arguments: Hashable) -> Future[T]:
        """Queue `function(*arguments)`, or return the future of an identical earlier call."""
        with self._lock:
            if (key := (function, *arguments)) not in self._futures:
                self._futures[key] = self._pool.submit(function, *arguments)
            return self._futures[key]

    def submit_peer(self, script: Path, *arguments: Hashable) -> Future[dict[str, Any]] | None:
        """Queue a peer's script, or return None if the peers are not installed."""
        return self.submit(self._run_peer, script, *arguments) if self.peer_python else None

    def read_dataset(self, relative_path: str) -> pd.DataFrame:
        """Return a table of the data directory, with absolute paths."""
        table_path = self.data_directory / relative_path
        table = read_table(table_path)
        return table.assign(path=[str(table_path.parent / path) for path in table.path])

    def list_images(self, relative_directory: str) -> pd.DataFrame:
        """Return a table of the images in a subdirectory of the data directory."""
        paths = sorted((self.data_directory / relative_directory).glob("*.nii.gz"))
        return pd.DataFrame({"participant_id": [path.name.removesuffix(".nii.gz") for path in paths], "path": paths})

    def write_table(self, name: str, table: pd.DataFrame, labeled_dataset: str | None = None) -> Path:
        """Write a table to a directory of its own, with links to the labels of a dataset where scorers expect them."""
        path = self.work_directory / name / "participants.tsv"
        with self._lock:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                table.head(self.max_scans or len(table)).to_csv(path, sep="\t", index=False)
                if labeled_dataset:
                    for subdirectory in ("labels", "tissues"):
                        (path.parent / subdirectory).symlink_to(self.data_directory / labeled_dataset / subdirectory)
        return path

    def run_stages(self, table_path: Path, voxel_mm: float, last_stage: str) -> ProcessedStudy:
        """Run each stage as a separate command, so that its peak memory is measured separately."""
        path = table_path.with_name(f"{last_stage}-{voxel_mm:g}mm".replace(".", "_") + ".zarr")
        peak_mb = {"ingest": run_megamorph("ingest", table_path, path, "--voxel", voxel_mm, "--workers", 1).peak_mb}
        for stage in STAGES[1 : STAGES.index(last_stage) + 1]:
            if stage == "measure":  # The register command runs this stage too.
                peak_mb[stage] = peak_mb["register"]
            else:
                peak_mb[stage] = run_megamorph(stage, path, "--workers", 1).peak_mb
        return read_processed_study(path, peak_mb)

    def export_tissue_maps(self, table_path: Path) -> Path:
        return self.run_stages(table_path, 2, "segment").export_maps("tissues")

    def score_label_overlap(self, deformations: Path, table_paths: Sequence[Path]) -> list[dict[str, float]]:
        scorer = self._import_scorer("score_overlap")
        return [scorer.score(_resample_deformations(deformations, scorer.VOXEL_MM), path) for path in table_paths]

    def score_tissue_maps(self, maps_directory: Path, table_paths: Sequence[Path]) -> list[dict[str, float]]:
        return [self._import_scorer("score_tissues").score(maps_directory, path) for path in table_paths]

    def _run_peer(self, script: Path, *arguments: object) -> dict[str, Any]:
        """Return the JSON metrics on the last line of a peer's output, with its peak memory."""
        result = run_command(self.peer_python, script, *arguments)
        return json.loads(result.stdout.splitlines()[-1]) | {"peak_mb": result.peak_mb}

    def _import_scorer(self, name: str) -> ModuleType:
        with self._lock:
            if name not in sys.modules:
                sys.path.append(str(self.scripts_directory))
                module: Any = importlib.import_module(name)
                if name == "score_overlap":
                    module.warp = _memoize_warp(module.warp)
            return sys.modules[name]


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", dtype=str)


def measure_volumes(maps_directory: Path, scan_id: str) -> pd.Series:
    """Return the tissue and intracranial volumes of a scan's exported maps, in millilitres."""
    volumes = {}
    for tissue in ("gm", "wm", "csf"):
        image = nib.load(maps_directory / f"{scan_id}_{tissue}.nii.gz")
        volumes[tissue] = image.get_fdata().sum() * abs(np.linalg.det(image.affine)) / 1000
    return pd.Series(volumes | {"icv": sum(volumes.values())})


def resample_mask(maps_directory: Path, scan_id: str, reference: nib.Nifti1Image) -> np.ndarray:
    """Return a scan's exported intracranial mask on the grid of `reference`."""
    mask = nib.load(maps_directory / f"{scan_id}_mask.nii.gz")
    return resample_from_to(mask, nib.squeeze_image(reference), order=0).get_fdata() > 0.5


def _memoize_warp[T](warp: Callable[[Path, Path], T]) -> Callable[[Path, Path], T]:
    """Cache the warping of labels, which is slow and is needed for both the full set of scans and its subsets."""
    cached_warp = cache(warp)
    return lambda deformation_path, labels_path: cached_warp(deformation_path, labels_path.resolve())


@cache
def _resample_deformations(directory: Path, voxel_mm: float) -> Path:
    """Return a directory with the deformations at `voxel_mm`, the only voxel size that the scorer accepts."""
    output_directory = directory.with_name(f"{directory.name}-resampled")
    for path in directory.glob("*_deformation.nii.gz"):
        image = nib.load(path)
        source_grid = Grid(image.shape[:3], image.affine)
        if np.allclose(source_grid.voxel_mm, voxel_mm):
            return directory
        shape = ((np.array(source_grid.shape) - 1) * source_grid.voxel_mm // voxel_mm).astype(int)
        grid = Grid.from_center(shape, voxel_mm, source_grid.center)
        field = resample_volume(Volume(pad_to_float4(image.get_fdata(dtype=np.float32).squeeze()), source_grid), grid)
        output_directory.mkdir(exist_ok=True)
        nib.save(nib.Nifti1Image(field.values[..., :3], grid.affine), output_directory / path.name)
    return output_directory
