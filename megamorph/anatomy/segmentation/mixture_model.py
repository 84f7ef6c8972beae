"""The intensity model of a scan: a Gaussian mixture with partial volume classes, multiplied by a bias field.

Tissues are in the order CSF, grey matter, white matter. The five classes are those three, then the mixtures of grey
matter with CSF and with white matter. Corrected intensities are scaled so that white matter is 1.
"""

from dataclasses import dataclass

import numpy as np

from megamorph.anatomy.segmentation.bias_field import BiasField, fit_bias_field
from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import smooth_volume

# The intensities of air, CSF, grey and white matter on the standard scale, which is common to all scans.
STANDARD_INTENSITIES = np.array([0, 0.25, 0.6, 0.85], np.float32)

BIN_COUNT = 256
MAX_BINNED_INTENSITY = 1.5
BIN_CENTERS = (np.arange(BIN_COUNT) + 0.5) * MAX_BINNED_INTENSITY / BIN_COUNT

# A pure class is one Gaussian component. A mixed class has equally weighted components at uniformly spaced fractions.
_CLASS_COUNT = 5
_MIXED_COMPONENT_COUNT = 16
_MIXING_FRACTIONS = (np.arange(_MIXED_COMPONENT_COUNT)[:, None] + 0.5) / _MIXED_COMPONENT_COUNT
_COMPONENT_TISSUE_FRACTIONS = np.r_[
    np.eye(3),
    (1 - _MIXING_FRACTIONS) * [1, 0, 0] + _MIXING_FRACTIONS * [0, 1, 0],
    (1 - _MIXING_FRACTIONS) * [0, 1, 0] + _MIXING_FRACTIONS * [0, 0, 1],
]
_COMPONENT_CLASS_ONE_HOT = np.eye(_CLASS_COUNT).repeat(
    [1, 1, 1, _MIXED_COMPONENT_COUNT, _MIXED_COMPONENT_COUNT], axis=0
)

_BIAS_UPDATE_COUNT = 4
_EM_STEPS_PER_BIAS_UPDATE = 2
_MIN_STD = 0.02
_MAX_STD_RATIO = 1.6  # relative to white matter
_OUTLIER_DENSITY = 0.01
_HYPOINTENSITY_DENSITY = 0.1  # relative to the prior of pure white matter
_PRIOR_OFFSET = 0.02

# The first bias field is fitted with increasing flexibility. It can follow a gradual loss of signal step by step,
# whereas a cavity has a sharp edge and remains an outlier.
_INITIAL_WAVELENGTHS_MM = (240.0, 240.0, 160.0, 120.0, 90.0, 90.0)
_INITIAL_GM_MEAN = 0.72
_TEXTURE_FWHM_MM, _TEXTURE_STDS = 7, (0.05, 0.1)
_MAX_LOG_RESIDUAL = 0.55  # CSF differs from tissue by more than this
# A field that is strong or has a local dropout, as at 7 T, also has finer detail. The wavelength falls as the SD or the
# Laplacian of the field's logarithm rises through these ranges.
_FIELD_WAVELENGTHS_MM, _FIELD_STDS, _FIELD_LAPLACIANS = (63, 33), (0.13, 0.25), (5e-4, 1e-3)


@dataclass(frozen=True, eq=False)
class TissueMixture:
    """The mean and SD of each pure tissue's intensity, and the proportions of the five classes."""

    means: np.ndarray
    stds: np.ndarray
    proportions: np.ndarray

    def compute_standard_intensities(self) -> np.ndarray:
        """Map each bin to the standard scale, piecewise linearly between the tissue means and capped at 1."""
        _, gm, wm = self.means
        extrapolated = 2 * STANDARD_INTENSITIES[3] - STANDARD_INTENSITIES[2]
        table: np.ndarray = np.interp(BIN_CENTERS, [0, *self.means, 2 * wm - gm], [*STANDARD_INTENSITIES, extrapolated])
        return table.clip(0, 1).astype(np.float32)

    def compute_tissue_fractions(self) -> np.ndarray:
        """Return the posterior mean fraction of each tissue in each bin."""
        bins = to_bins(BIN_CENTERS.clip(self.means[0] - 3 * self.stds[0], self.means[2] + 3 * self.stds[2]))
        joint = self._compute_component_densities()[bins] * (_COMPONENT_CLASS_ONE_HOT @ self.proportions)
        fractions: np.ndarray = joint @ _COMPONENT_TISSUE_FRACTIONS / joint.sum(axis=1, keepdims=True)
        return fractions

    def compute_class_likelihoods(self) -> np.ndarray:
        """Return the density of each class in each bin."""
        return np.asarray(self._compute_component_densities() @ _COMPONENT_CLASS_ONE_HOT, np.float32)

    def _compute_component_densities(self) -> np.ndarray:
        """Return the density of each component in each bin, times its weight within its class."""
        stds = _COMPONENT_TISSUE_FRACTIONS @ self.stds
        z_scores = (BIN_CENTERS[:, None] - _COMPONENT_TISSUE_FRACTIONS @ self.means) / stds
        class_sizes = _COMPONENT_CLASS_ONE_HOT @ _COMPONENT_CLASS_ONE_HOT.sum(axis=0)
        densities: np.ndarray = (np.exp(-0.5 * z_scores**2) + 1e-15) / (stds * np.sqrt(2 * np.pi) * class_sizes)
        return densities


@dataclass(frozen=True, eq=False)
class IntensityModel:
    bias_field: BiasField
    mixture: TissueMixture
    prior_correlation: float  # of the corrected intensities with those that the priors predict; 0 if inverted
    is_inverted: bool  # whether grey matter is brighter than white matter, which the mixture cannot represent

    def standardize_image(self, image: Volume) -> Volume:
        """Remove the bias field and convert to the standard intensity scale."""
        bins = to_bins(self.bias_field.correct_image(image).values)
        return Volume(self.mixture.compute_standard_intensities()[bins], image.grid)


def fit_intensity_model(
    image: Volume, mask: np.ndarray, priors: np.ndarray, bias_domain: Grid, initial_model: IntensityModel | None
) -> IntensityModel:
    """Fit the voxels of `image` in `mask` by expectation-maximization. `priors` has three tissues for each of them."""
    intensities = image.values[mask]
    log_intensities = np.log(np.maximum(intensities, 0.01))

    def fit_and_remove_bias(
        log_expected: np.ndarray, weights: np.ndarray, wavelength_mm: float
    ) -> tuple[BiasField, np.ndarray]:
        log_ratio, dense_weights = np.zeros((2, *mask.shape), np.float32)
        log_ratio[mask], dense_weights[mask] = log_intensities - log_expected, weights + 1e-6
        bias_field = fit_bias_field(Volume(log_ratio, image.grid), dense_weights, bias_domain, wavelength_mm)
        return bias_field, intensities * np.exp(-bias_field.evaluate_log(image.grid)[mask])

    csf, gm, wm = (priors + np.float32(_PRIOR_OFFSET)).T
    class_priors = np.stack([csf**2, gm**2, wm**2, 2 * csf * gm, 2 * gm * wm], axis=1)
    if initial_model is None:
        # Estimate the first field from the priors alone, so that strong bias cannot lead to a local optimum.
        expected = (_INITIAL_GM_MEAN * gm + wm) / (gm + wm)
        corrected = intensities / np.median(intensities / expected)
        # Cortex is never uniform over a wide region, so where it seems to be, it has been replaced by CSF.
        is_textured = _find_texture(log_intensities, Volume(mask, image.grid))
        prior_weights = (1 - priors[:, 0]) ** 4 * np.maximum(is_textured, wm > 2 * gm)
        for wavelength_mm in _INITIAL_WAVELENGTHS_MM:
            residuals = np.log(np.maximum(corrected, 0.01) / expected)
            biweights = (1 - (np.minimum(residuals, 0) / _MAX_LOG_RESIDUAL) ** 2).clip(0) ** 2
            bias_field, corrected = fit_and_remove_bias(np.log(expected), prior_weights * biweights, wavelength_mm)
        wm_mean = np.median(corrected[wm >= np.quantile(wm, 0.8)])
        means = _constrain_means(
            np.r_[np.quantile(corrected, 0.02), np.quantile(corrected[biweights > 0], 0.4), wm_mean]
        )
        mixture = TissueMixture(means, np.full(3, (means[2] - means[1]) / 4), class_priors.mean(axis=0))
    else:
        bias_field, mixture = initial_model.bias_field, initial_model.mixture
        corrected = bias_field.correct_image(image).values[mask]
    wavelength_mm = _select_wavelength(bias_field, Volume(mask, image.grid))
    # The priors give the spatial distribution of each class, and these weights adapt its prevalence to the scan.
    class_weights = np.ones(_CLASS_COUNT, np.float32)
    for _ in range(_BIAS_UPDATE_COUNT):
        bins = to_bins(corrected)
        hypointensity_priors = class_priors[:, 2] * (corrected < mixture.means[2])
        for _ in range(_EM_STEPS_PER_BIAS_UPDATE):
            prior_sums = class_priors @ class_weights
            joint = class_priors * (mixture.compute_class_likelihoods() * class_weights).take(bins, axis=0)
            outliers = _OUTLIER_DENSITY * prior_sums + _HYPOINTENSITY_DENSITY * class_weights[2] * hypointensity_priors
            posterior = joint / (joint @ np.ones(_CLASS_COUNT, np.float32) + outliers)[:, None]
            mixture = _update_mixture(mixture, corrected, posterior)
            class_weights = (mixture.proportions / ((1 / prior_sums) @ class_priors)).astype(np.float32)
            class_weights /= class_weights.max()
        # Move the overall scale into the bias field, so that the white matter mean stays at 1.
        mixture = TissueMixture(mixture.means / mixture.means[2], mixture.stds / mixture.means[2], mixture.proportions)
        precisions = posterior[:, 1:3] * ((mixture.means / mixture.stds)[1:] ** 2).astype(np.float32)
        weights = precisions[:, 0] + precisions[:, 1] + 1e-12
        log_expected = precisions[:, 0] / weights * np.float32(np.log(mixture.means[1]))
        bias_field, corrected = fit_and_remove_bias(log_expected, weights, wavelength_mm)
    correlation = np.corrcoef(corrected.clip(0, 1.1), priors @ mixture.means.astype(np.float32))[0, 1]
    is_inverted = _is_contrast_inverted(corrected, gm, wm) if initial_model is None else initial_model.is_inverted
    return IntensityModel(bias_field, mixture, 0.0 if is_inverted else float(correlation), is_inverted)


def _select_wavelength(bias_field: BiasField, mask: Volume) -> float:
    """Return the wavelength in mm with which to refit `bias_field`, from its variation within `mask`."""
    std = bias_field.evaluate_log(mask.grid)[mask.values].std()
    laplacian = np.quantile(bias_field.evaluate_laplacian(mask.grid)[mask.values], 0.99)
    strength = max(np.interp(std, _FIELD_STDS, [0, 1]), np.interp(laplacian, _FIELD_LAPLACIANS, [0, 1]))
    return float(np.interp(strength, [0, 1], _FIELD_WAVELENGTHS_MM))


def _find_texture(log_intensities: np.ndarray, mask: Volume) -> np.ndarray:
    """Return a soft mask of the voxels in `mask` around which `log_intensities` vary as much as in cortex."""
    moments = np.zeros((*mask.grid.shape, 3), np.float32)
    moments[mask.values] = np.vander(log_intensities, 3, increasing=True)
    total, first, second = smooth_volume(Volume(moments, mask.grid), _TEXTURE_FWHM_MM).values[mask.values].T
    stds = np.sqrt((second / total - (first / total) ** 2).clip(0))
    return np.asarray(np.interp(stds, _TEXTURE_STDS, [0, 1]), np.float32)


def _is_contrast_inverted(corrected: np.ndarray, gm_priors: np.ndarray, wm_priors: np.ndarray) -> bool:
    """Return whether grey matter is brighter than white. The priors must not be warped yet, or they fit any scan."""
    is_tissue = corrected > 0.5 * np.quantile(corrected, 0.9)
    gm_level, wm_level = (
        np.quantile(corrected[is_tissue][priors >= np.quantile(priors, 0.8)], 0.75)  # above any lesions
        for priors in (gm_priors[is_tissue], wm_priors[is_tissue])
    )
    return bool(gm_level > wm_level)


def to_bins(corrected: np.ndarray) -> np.ndarray:
    positions: np.ndarray = corrected * np.float32(BIN_COUNT / MAX_BINNED_INTENSITY)
    return positions.clip(0, BIN_COUNT - 1).astype(np.uint8)


def _constrain_means(means: np.ndarray) -> np.ndarray:
    """Enforce the T1 order and a minimum contrast, so that another modality gives finite values and a poor fit."""
    wm = max(means[2], 0.2)
    gm = np.clip(means[1], 0.1, 0.98 * wm)
    return np.array([np.clip(means[0], 0.01, 0.9 * gm), gm, wm])


def _update_mixture(mixture: TissueMixture, corrected: np.ndarray, posterior: np.ndarray) -> TissueMixture:
    """Run the M-step. Tissue moments use only the pure classes, and one pseudo-count keeps an empty class defined."""
    counts = np.ones(len(posterior), np.float32) @ posterior + 1.0
    pure_posterior = posterior[:, :3]
    means = (corrected @ pure_posterior + mixture.means) / counts[:3]
    mean_squares = (corrected.astype(float) ** 2 @ pure_posterior + mixture.means**2 + mixture.stds**2) / counts[:3]
    stds = np.sqrt(np.maximum(mean_squares - means**2, _MIN_STD**2))
    # Without an upper limit, the broad pure classes would absorb the adjacent mixed voxels.
    return TissueMixture(_constrain_means(means), np.minimum(stds, _MAX_STD_RATIO * stds[2]), counts / counts.sum())
