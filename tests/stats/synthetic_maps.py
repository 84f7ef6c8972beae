"""Synthetic cohorts of feature maps with planted effects."""

import numpy as np
from scipy import ndimage

from megamorph.geometry import Grid, Volume
from megamorph.learn.data.sources import ArraySource
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.masker import Masker


class SyntheticCohort:
    """Smooth noise maps on a cube of 4 mm voxels, with an effect of age, from three sites of unequal mean and noise.

    `covariates` has four columns: the intercept, age and two site indicators.
    """

    def __init__(self, n_participants, *, grid_size=12, seed=0):
        self.n_participants = n_participants
        self.rng = np.random.default_rng(seed)
        self.grid = Grid.from_center(grid_size, 4)
        self.sites = np.arange(n_participants) % 3
        self.age = self.rng.uniform(-1, 1, n_participants)
        self.covariates = np.c_[np.ones(n_participants), self.age, self.sites[:, None] == [1, 2]]
        self.values = self.draw_noise(n_participants) * np.float32([0.8, 1, 1.4])[self.sites, None]
        self.values += 10 + 2 * self.draw_noise(3)[self.sites] + np.outer(self.age, self.draw_noise(1))

    def draw_noise(self, n_maps):
        """Return flattened maps of smooth noise with unit variance."""
        white_noise = self.rng.standard_normal((n_maps, *self.grid.shape), np.float32)
        smooth_noise = ndimage.gaussian_filter(white_noise, 0.8, axes=(1, 2, 3), mode="wrap").reshape(n_maps, -1)
        return smooth_noise / smooth_noise.std()

    def draw_labels(self, site_prevalences=(0.5, 0.5, 0.5)):
        return (self.rng.random(self.n_participants) < np.array(site_prevalences)[self.sites]).astype(int)

    def make_sphere_mask(self, center_mm, radius_mm=11):
        return np.linalg.norm(self.grid.compute_coordinates().reshape(-1, 3) - center_mm, axis=1) < radius_mm

    def plant_atrophy(self, center_mm, amounts):
        """Subtract each participant's amount inside a sphere, and return the sphere's mask."""
        mask = self.make_sphere_mask(center_mm)
        self.values -= np.outer(amounts, mask)
        return mask

    @property
    def source(self):
        column_indices = np.arange(self.values.shape[1]).reshape(*self.grid.shape, 1)
        return ArraySource({"maps": self.values}, {"maps": Volume(column_indices, self.grid)})

    @property
    def matrix(self):
        return ChunkedMatrix.from_array(self.values)

    @property
    def masker(self):
        return Masker.from_source(self.source, "maps")


def compute_dice(actual_mask, expected_mask):
    return 2 * (actual_mask & expected_mask).sum() / (actual_mask.sum() + expected_mask.sum())
