import numpy as np
import pytest

from megamorph.anatomy.morphometry.thickness import measure_cortex
from megamorph.geometry import Grid, Volume
from megamorph.simulate import Scanner
from megamorph.simulate.folded_cortex import estimate_fractions, measure_phantom_thickness, simulate_folded_cortex

GM, WM, CSF = range(3)


def measure_phantom(thickness_mm, **options):
    return measure_phantom_thickness(estimate_fractions(simulate_folded_cortex(thickness_mm, **options), Scanner()))


def measure_mean_thickness(thickness_mm, **options):
    thickness, weights = measure_phantom(thickness_mm, **options)
    return np.average(thickness, weights=weights)


def measure_shells(shells, voxel_mm=1, vessel_radius=None):
    """Measure concentric shells, given as (tissue, outer radius) from the centre outward, and a bright ring."""
    grid = Grid.from_center(np.ceil(44 / np.array(voxel_mm)).astype(int), voxel_mm, (0.3, 0.1, 0.2))
    coordinates = grid.compute_coordinates()
    radii = np.linalg.norm(coordinates, axis=-1)
    edge_widths = np.linalg.norm(coordinates * grid.voxel_mm, axis=-1) / radii
    fractions, enclosed = np.zeros((*grid.shape, 4)), 0
    for tissue, radius in [*shells, (CSF, 100)]:
        cumulative = np.clip((radius - radii) / edge_widths + 0.5, 0, 1)
        fractions[..., tissue] += cumulative - enclosed
        enclosed = cumulative
    if vessel_radius:
        ring_distances = np.hypot(np.linalg.norm(coordinates[..., :2], axis=-1) - vessel_radius, coordinates[..., 2])
        fractions[ring_distances < 1.7], fractions[ring_distances < 1] = np.eye(4)[GM], np.eye(4)[WM]
    labels = np.array([1002, 2, 0, 0], np.uint16)[fractions.argmax(axis=-1)]
    return measure_cortex(Volume(np.rint(fractions * 255).astype(np.uint8), grid), labels)


@pytest.mark.parametrize("thickness_mm", [1.5, 2.5, 4])
def test_touching_banks_are_separated(thickness_mm):
    thickness, weights = measure_phantom(thickness_mm)
    assert np.average(np.abs(thickness - thickness_mm), weights=weights) < 0.15


def test_thinning_that_opens_a_sulcus_by_less_than_a_voxel_is_recovered():
    assert measure_mean_thickness(2.5) - measure_mean_thickness(2.3, gap_mm=0.4) == pytest.approx(0.2, rel=0.2)


def test_thickness_is_unbiased_at_2_mm():
    assert measure_mean_thickness(2.5, voxel_mm=2, gap_mm=0.4) == pytest.approx(2.5, abs=0.15)


@pytest.mark.parametrize("voxel_mm", [0.8, 1, (1, 1, 3)])
def test_spherical_cortex_has_analytic_thickness_area_and_curvature(voxel_mm):
    samples = measure_shells([(WM, 12), (GM, 15)], voxel_mm)
    assert np.average(samples.thickness, weights=samples.weights) == pytest.approx(3, abs=0.15)
    assert samples.areas.sum() == pytest.approx(4 * np.pi * 12**2, rel=0.05)
    assert np.average(samples.mean_curvatures, weights=samples.areas) == pytest.approx(1 / 12, rel=0.1)


def test_dura_beyond_a_thin_layer_of_csf_is_excluded():
    samples = measure_shells([(WM, 12), (GM, 14.5), (CSF, 15.3), (GM, 17)])
    assert np.average(samples.thickness, weights=samples.weights) == pytest.approx(2.5, abs=0.2)


def test_bright_vessel_is_not_measured_as_a_gyrus():
    samples = measure_shells([(WM, 12), (GM, 14.5)], vessel_radius=17)
    is_on_vessel = np.linalg.norm(samples.points, axis=1) > 14
    assert is_on_vessel.any()
    assert not samples.weights[is_on_vessel].any()
    assert np.average(samples.thickness, weights=samples.weights) == pytest.approx(2.5, abs=0.15)


def test_banks_of_unequal_thickness_are_divided_at_the_csf():
    samples = measure_shells([(WM, 10), (GM, 13.5), (CSF, 14.3), (GM, 16.1), (WM, 100)])
    is_inner = np.linalg.norm(samples.points, axis=1) < 13
    assert samples.thickness[is_inner].mean() == pytest.approx(3.5, abs=0.2)
    assert samples.thickness[~is_inner].mean() == pytest.approx(1.8, abs=0.2)


def test_cortex_that_the_field_of_view_cuts_has_no_weight():
    samples = measure_shells([(WM, 20), (GM, 23)])
    assert np.average(samples.thickness, weights=samples.weights) == pytest.approx(3, abs=0.15)
    assert not samples.weights[np.abs(samples.normals).max(axis=1) > 0.99].any()


def test_maps_without_white_matter_have_no_samples():
    assert len(measure_shells([(GM, 12)]).thickness) == 0
