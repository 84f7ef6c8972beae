"""The differential operator L that defines the kinetic energy of a velocity field, applied by FFT."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from megamorph._utils.jit import jit
from megamorph.geometry.grid import Grid
from megamorph.geometry.simd import make_float4, store_float4


@dataclass(frozen=True)
class Regularizer:
    """The weights of L = absolute + membrane Lap + bending Lap^2 - volume grad div.

    Lap is the negative Laplacian, and lengths are in millimetres.
    """

    absolute: float
    membrane: float
    bending: float
    volume: float

    def apply_power(self, field: np.ndarray, mesh: Grid, *, power: float = 1, shift: float = 0) -> np.ndarray:
        """Multiply a periodic four-channel vector `field` by (L + shift)^power."""
        spectrum = fft.rfftn(field[..., :3], axes=(0, 1, 2))
        _multiply_spectrum(spectrum, _compute_frequency_response(self, mesh, power, shift))
        out = np.empty_like(field)
        _pad_vectors(fft.irfftn(spectrum, mesh.shape, axes=(0, 1, 2), overwrite_x=True).reshape(-1, 3), out)
        return out


@lru_cache(maxsize=24)
def _compute_frequency_response(regularizer: Regularizer, mesh: Grid, power: float, shift: float) -> np.ndarray:
    """Return five values (d, g, sign) for each frequency, such that the operator is g I + sign d d^T."""
    nx, ny, nz = mesh.shape
    frequencies = np.meshgrid(fft.fftfreq(nx), fft.fftfreq(ny), fft.rfftfreq(nz), indexing="ij", sparse=True)
    axes = list(zip(frequencies, mesh.voxel_mm, strict=True))
    laplacian = sum((2 * np.sin(np.pi * frequency) / spacing) ** 2 for frequency, spacing in axes)
    derivatives = [np.sin(2 * np.pi * frequency) / spacing for frequency, spacing in axes]
    squared_norm = sum(derivative**2 for derivative in derivatives)
    # The volume term acts only on the component along the wave vector.
    transverse = shift + regularizer.absolute + regularizer.membrane * laplacian + regularizer.bending * laplacian**2
    longitudinal_excess = (transverse + regularizer.volume * squared_norm) ** power - transverse**power
    scale = np.sqrt(np.abs(longitudinal_excess) / np.maximum(squared_norm, 1e-12))
    direction = [derivative * scale for derivative in derivatives]
    return np.stack([*direction, transverse**power, np.sign(longitudinal_excess)], -1, dtype=np.float32)


@jit
def _multiply_spectrum(spectrum: np.ndarray, response: np.ndarray) -> None:
    vectors, gains = spectrum.reshape(-1, 3), response.reshape(-1, 5)
    for i in range(len(vectors)):
        projection = vectors[i, 0] * gains[i, 0] + vectors[i, 1] * gains[i, 1] + vectors[i, 2] * gains[i, 2]
        signed_projection = projection * gains[i, 4]
        for axis in range(3):
            vectors[i, axis] = vectors[i, axis] * gains[i, 3] + signed_projection * gains[i, axis]


@jit
def _pad_vectors(vectors: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(vectors)):
        store_float4(out, index, make_float4(vectors[index, 0], vectors[index, 1], vectors[index, 2], 0))
