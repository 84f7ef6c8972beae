"""The smooth multiplicative intensity non-uniformity of a scan, in a cosine basis."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from megamorph.geometry import Grid, Volume
from megamorph.geometry.smoothing import multiply_along_axes

# The basis functions have zero slope at the boundary of their domain, so it is larger than a brain.
_DOMAIN_SIZE_MM = 210
# The basis ends at this multiple of the frequency that the smoothness penalty attenuates by half.
_MAX_FREQUENCY_RATIO = 1.25
_MAX_FREQUENCY = 12  # in half periods over the domain; the cost of a fit grows with its ninth power


@dataclass(frozen=True, eq=False)
class BiasField:
    """The cosine coefficients of the field's logarithm, over the field of view of `domain`."""

    coefficients: np.ndarray
    domain: Grid

    def evaluate_log(self, grid: Grid) -> np.ndarray:
        """Return the logarithm of the field on a `grid` whose axes are parallel to the domain's."""
        return multiply_along_axes(self.coefficients, _make_cosine_bases(self.domain, grid, len(self.coefficients)))

    def evaluate_laplacian(self, grid: Grid) -> np.ndarray:
        """Return the Laplacian of the field's logarithm in mm^-2, which is positive in a local loss of signal."""
        eigenvalues = -np.square(np.indices(self.coefficients.shape) * (np.pi / _DOMAIN_SIZE_MM)).sum(axis=0)
        return BiasField(np.asarray(self.coefficients * eigenvalues, np.float32), self.domain).evaluate_log(grid)

    def correct_image(self, image: Volume) -> Volume:
        return Volume(image.values * np.exp(-self.evaluate_log(image.grid).clip(-3, 3)), image.grid)


def make_bias_domain(grid: Grid, center: np.ndarray) -> Grid:
    """Create a one-voxel cube around `center` with the axes of `grid`, independent of the scan's field of view."""
    affine = np.eye(4)
    affine[:3] = np.c_[grid.affine[:3, :3] / grid.voxel_mm * _DOMAIN_SIZE_MM, center]
    return Grid((1, 1, 1), affine)


def _make_cosine_bases(domain: Grid, grid: Grid, cosine_count: int) -> list[np.ndarray]:
    return [
        np.cos(np.outer(coordinates + 0.5, np.arange(cosine_count)) * np.pi).astype(np.float32)
        for coordinates in domain.compute_axis_coordinates(grid)
    ]


def fit_bias_field(log_ratio: Volume, weights: np.ndarray, domain: Grid, wavelength_mm: float) -> BiasField:
    """Fit `log_ratio`, log(observed / expected intensity), by weighted least squares with a bending penalty.

    Variation with a period of `wavelength_mm` is attenuated by about half.
    """
    cutoff_frequency = 2 * _DOMAIN_SIZE_MM / wavelength_mm
    max_frequency = min(_MAX_FREQUENCY_RATIO * cutoff_frequency, _MAX_FREQUENCY)
    cosine_count = int(max_frequency) + 1
    bases = _make_cosine_bases(domain, log_ratio.grid, cosine_count)
    frequencies = np.indices((cosine_count,) * 3)
    squared_frequencies = np.square(frequencies).sum(axis=0)
    is_used = squared_frequencies < max_frequency**2
    weights = weights / weights.sum()
    # The basis is separable, so the normal matrix needs only the pairwise products along each axis.
    basis_products = [(basis[:, :, None] * basis[:, None]).reshape(len(basis), -1).T for basis in bases]
    product_indices = tuple(frequency[is_used, None] * cosine_count + frequency[is_used] for frequency in frequencies)
    normal_matrix = multiply_along_axes(weights, basis_products)[product_indices].astype(float)
    penalties = (squared_frequencies[is_used] / cutoff_frequency**2) ** 2 / 8  # a basis function's mean square is 1/8
    normal_matrix[np.diag_indices_from(normal_matrix)] += penalties + 1e-6
    right_hand_side = multiply_along_axes(weights * log_ratio.values, [basis.T for basis in bases])[is_used]
    coefficients = np.zeros(is_used.shape, np.float32)
    coefficients[is_used] = linalg.cho_solve(linalg.cho_factor(normal_matrix), right_hand_side)
    return BiasField(coefficients, domain)
