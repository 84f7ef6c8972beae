"""Simulated multi-site cohorts: their phenotypes, their planted effects and their files."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from megamorph.exceptions import MegamorphError
from megamorph.simulate.head import Anatomy, Scanner, SimulatedHead, simulate_head
from megamorph.simulate.phantom import Region

# The region of atrophy of each subtype.
REGIONS = (
    Region((-46, -14, -16), 24),  # Left temporal lobe
    Region((34, 34, 22), 24),  # Right frontal lobe
    Region((38, -58, 38), 24),  # Right parietal lobe
    Region((-30, 14, 46), 24),  # Left frontal lobe
)

_LESION_RADIUS_MM = 14
_FIRST_VISIT_DATE = np.datetime64("2020-01-01")
_AGING_ONSET_YEARS = 18
_ANNUAL_GRAY_LOSS = 0.003
_ANNUAL_VENTRICLE_GROWTH = 0.014


@dataclass(frozen=True, eq=False)
class SimulatedCohort:
    """A simulated cohort, whose heads are rendered on demand.

    To plant other effects, change the columns of `table` or replace entries of `anatomies` and `scanners`.

    Attributes
    ----------
    table : pandas.DataFrame
        The IDs, relative path and phenotypes of each scan.
    anatomies : list of Anatomy
        The anatomy of each row of `table`.
    scanners : list of Scanner
        The scanner of each row of `table`.
    voxel_mm : float or array-like of three floats
        The voxel size of the scans.
    """

    table: pd.DataFrame
    anatomies: list[Anatomy]
    scanners: list[Scanner]
    voxel_mm: ArrayLike

    def __len__(self) -> int:
        return len(self.table)

    def head(self, row: int) -> SimulatedHead:
        """Render one scan in memory.

        Parameters
        ----------
        row : int
            The position of the scan in `table`.

        Returns
        -------
        SimulatedHead
            The scan and its ground truth.
        """
        return simulate_head(self.anatomies[row], self.scanners[row], voxel_mm=self.voxel_mm, seed=row % len(self))

    def write(self, folder: str | PathLike[str], *, workers: int = 1) -> Path:
        """Write `scans/`, `participants.tsv` and `truth.tsv`, which has the true volumes of each scan in ml.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        workers : int, default=1
            The number of threads. Each holds one head in memory at a time.

        Returns
        -------
        pathlib.Path
            The path of `participants.tsv`.
        """
        directory = Path(folder)
        (directory / "scans").mkdir(parents=True, exist_ok=True)

        def write_scan(row: int) -> dict[str, float]:
            head = self.head(row)
            head.to_nifti().to_filename(directory / self.table["path"].iloc[row])
            return head.volumes()

        with ThreadPoolExecutor(workers) as pool:
            volumes = pd.DataFrame(pool.map(write_scan, range(len(self))), index=self.table.index)
        truth = self.table.filter(["participant_id", "session_id"]).join(volumes.round(2))
        truth.to_csv(directory / "truth.tsv", sep="\t", index=False)
        self.table.to_csv(directory / "participants.tsv", sep="\t", index=False)
        return directory / "participants.tsv"


def simulate_cohort(
    people: int,
    *,
    sites: int = 3,
    voxel_mm: ArrayLike = 3.0,
    seed: int = 0,
    ages: tuple[float, float] = (20, 80),
    patients: float = 0.5,
    atrophy: float = 0.3,
    subtypes: int = 1,
    lesions: float = 0.0,
    ventricles: float = 1.0,
    site_effect: float = 1.0,
    confounding: float = 0.0,
    visits: int = 1,
    interval_years: float = 1.0,
    yearly_rate: float = 0.02,
) -> SimulatedCohort:
    """Draw a random cohort. No image is rendered until its `head` or `write` method is called.

    Parameters
    ----------
    people : int
        The number of participants.
    sites : int, default=3
        The number of sites, each with its own scanner.
    voxel_mm : float or array-like of three floats, default=3.0
        The voxel size, from 0.5 to 12 mm.
    seed : int, default=0
        The random seed.
    ages : tuple of two floats, default=(20, 80)
        The range of ages at the first visit.
    patients : float, default=0.5
        The fraction of participants who are patients. Patients and controls are matched in age and sex.
    atrophy : float, default=0.3
        The fraction of grey matter that a patient has lost in `REGIONS[subtype - 1]`, before multiplication by the
        patient's severity, which ranges from 0.5 to 1.5.
    subtypes : int, default=1
        The number of patient subtypes, from 1 to 4.
    lesions : float, default=0.0
        The fraction of patients who also have a lesion, each at a random location.
    ventricles : float, default=1.0
        The factor by which patients' ventricles are enlarged.
    site_effect : float, default=1.0
        The scale of the differences between scanners. At 0, all scanners are the same.
    confounding : float, default=0.0
        At 0, every site has the same fraction of patients. At 1, the fraction ranges from 0 at the first site to twice
        `patients` at the last.
    visits : int, default=1
        The number of scans of each participant.
    interval_years : float, default=1.0
        The time between visits, during which every participant ages.
    yearly_rate : float, default=0.02
        The fraction of its volume that a patient's region loses each year after the first visit.

    Returns
    -------
    SimulatedCohort
        The phenotypes, anatomy and scanner of each scan.
    """
    for name, count in {"people": people, "sites": sites, "visits": visits}.items():
        if count < 1:
            raise MegamorphError(f"`{name}` must be at least 1, not {count!r}.")
    if not 1 <= subtypes <= len(REGIONS):
        raise MegamorphError(f"`subtypes` must be from 1 to {len(REGIONS)}, not {subtypes!r}.")
    rng = np.random.default_rng(seed)
    scanners = [_draw_scanner(rng, site_effect) for _ in range(sites)]
    site_indices = np.arange(people) % sites
    patient_fractions = patients * (1 + confounding * (np.linspace(-1, 1, sites) if sites > 1 else np.zeros(1)))
    is_patient = np.zeros(people, bool)
    for site_index, fraction in enumerate(patient_fractions):
        site_mask = site_indices == site_index
        is_patient[site_mask] = _draw_mask(rng, int(site_mask.sum()), fraction)
    is_male, baseline_ages = _draw_matched_demographics(rng, is_patient, ages)
    patient_count = int(is_patient.sum())
    severities = is_patient * rng.uniform(0.5, 1.5, people).round(3)
    subtype_labels = np.zeros(people, int)
    subtype_labels[is_patient] = 1 + rng.permutation(patient_count) % subtypes
    has_lesion = np.zeros(people, bool)
    has_lesion[is_patient] = _draw_mask(rng, patient_count, lesions)

    rows, anatomies = [], []
    for index in range(people):
        participant_id = f"sub-{index + 1:0{max(3, len(str(people)))}d}"
        shape_seed = int(rng.integers(2**62))
        size_z, brain_age_z, ventricle_z = rng.standard_normal(3).clip(-3, 3)
        lesion = _draw_lesion(rng)
        regions = [REGIONS[subtype_labels[index] - 1]] if is_patient[index] else []
        for visit in range(visits):
            years = visit * interval_years
            aging_years = max(baseline_ages[index] + years + 3 * brain_age_z - _AGING_ONSET_YEARS, 0)
            healthy_ventricles = np.exp(_ANNUAL_VENTRICLE_GROWTH * aging_years + 0.12 * ventricle_z)
            anatomies.append(
                Anatomy(
                    seed=shape_seed,
                    size=float(np.exp(0.04 * (is_male[index] - 0.5) + 0.016 * size_z)),
                    ventricles=healthy_ventricles * ventricles ** is_patient[index],
                    grey_loss=1 - np.exp(-_ANNUAL_GRAY_LOSS * aging_years),
                    thinning=dict.fromkeys(regions, atrophy * severities[index]),
                    shrinkage=dict.fromkeys(regions if years else [], 1 - (1 - yearly_rate) ** years),
                    lesions=(lesion,) if has_lesion[index] else (),
                )
            )
            session_id = f"ses-{visit + 1}"
            scan_id = f"{participant_id}_{session_id}" if visits > 1 else participant_id
            date = _FIRST_VISIT_DATE + np.timedelta64(index % 365 + round(365.25 * years), "D")
            rows.append(
                {
                    "participant_id": participant_id,
                    **({"session_id": session_id, "date": str(date), "years": years} if visits > 1 else {}),
                    "path": f"scans/{scan_id}_T1w.nii.gz",
                    "site": f"site{site_indices[index] + 1}",
                    "age": round(baseline_ages[index] + years, 2),
                    "sex": "M" if is_male[index] else "F",
                    "diagnosis": "patient" if is_patient[index] else "control",
                    "severity": severities[index],
                    "subtype": subtype_labels[index],
                    **({"lesion": int(has_lesion[index])} if lesions else {}),
                }
            )
    scan_scanners = [scanners[site_index] for site_index in site_indices.repeat(visits)]
    return SimulatedCohort(pd.DataFrame(rows), anatomies, scan_scanners, voxel_mm)


def write_demo_cohort(output_directory: str | PathLike[str]) -> Path:
    """Write the demo's scans: 48 participants at three sites, half of them with left temporal atrophy.

    The sites differ in their fraction of patients, so the report shows how much site alone predicts.

    Parameters
    ----------
    output_directory : str or path-like
        The directory to write to, which is created if necessary.

    Returns
    -------
    pathlib.Path
        The path of `participants.tsv`.
    """
    return simulate_cohort(48, voxel_mm=3, atrophy=0.25, confounding=0.375).write(output_directory, workers=2)


def _draw_mask(rng: np.random.Generator, size: int, fraction: float) -> np.ndarray:
    """Return a random boolean mask whose number of true values is `fraction * size`, randomly rounded."""
    return rng.permutation(size) + 0.5 < fraction * size + rng.uniform(-0.5, 0.5)


def _draw_matched_demographics(
    rng: np.random.Generator, is_patient: np.ndarray, age_range: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `is_male` and the ages, stratified so that even small groups of patients and controls are matched."""
    is_male, ages = np.zeros(len(is_patient), bool), np.zeros(len(is_patient))
    for group_mask in (is_patient, ~is_patient):
        count = int(group_mask.sum())
        is_male[group_mask] = _draw_mask(rng, count, 0.5)
        ages[group_mask] = np.interp(rng.permutation(count) + rng.random(count), [0, count], age_range).round(1)
    return is_male, ages


def _draw_scanner(rng: np.random.Generator, site_effect: float) -> Scanner:
    """Return the default scanner with each parameter multiplied by a random factor."""
    default = Scanner()
    log_factors = site_effect * rng.uniform(-1, 1, 8) * [0.07, 0.2, 0.35, 0.35, 0.7, 0.01, 0.01, 0.01]
    gray, csf, noise, bias, gain, stretch_x, stretch_y, stretch_z = np.exp(log_factors).tolist()
    return Scanner(
        grey=default.grey * gray,
        csf=default.csf * csf,
        noise=default.noise * noise,
        bias=default.bias * bias,
        gain=default.gain * gain,
        stretch=(stretch_x, stretch_y, stretch_z),
    )


def _draw_lesion(rng: np.random.Generator) -> Region:
    """Return a sphere at a random point of an ellipsoid just below the cerebral convexity."""
    azimuth, elevation = rng.uniform(0, 2 * np.pi), rng.uniform(0.15, 1.0)
    x = 48 * np.cos(azimuth) * np.cos(elevation)
    y = 66 * np.sin(azimuth) * np.cos(elevation) - 18
    z = 48 * np.sin(elevation) + 10
    return Region((round(x), round(y), round(z)), _LESION_RADIUS_MM)
