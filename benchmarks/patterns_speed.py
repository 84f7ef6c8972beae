"""The speed of permutation tests compared with nilearn's `permuted_ols`, on the same maps and design and one thread."""

import argparse

import nibabel as nib
import numpy as np
from measurement import TableRow, measure_cpu_time, print_table
from nilearn.maskers import NiftiMasker
from nilearn.mass_univariate import permuted_ols
from scipy import ndimage
from threadpoolctl import threadpool_limits

from megamorph.anatomy.atlas import make_atlas_grid, make_brain_mask
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.glm.inference import run_permutation_test
from megamorph.stats.glm.linear_test import ContrastTest
from megamorph.stats.masker import Masker

MIN_PERMUTATIONS = 19


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=200)
    parser.add_argument("--permutations", type=int, default=2000, help="a tenth as many are run with TFCE")
    options = parser.parse_args()
    rng, brain_mask = np.random.default_rng(0), make_brain_mask(make_atlas_grid(4), 0)
    noise_images = (rng.standard_normal(brain_mask.grid.shape, np.float32) for _ in range(options.scans))
    values = np.stack([ndimage.gaussian_filter(image, 0.85)[brain_mask.values] for image in noise_images])
    tested_variable, age, volume = rng.standard_normal((3, options.scans, 1))
    masker = Masker(brain_mask.grid, np.flatnonzero(brain_mask.values), np.zeros(values.shape[1], int), ["gm"])
    peer_masker = NiftiMasker(nib.Nifti1Image(brain_mask.values.astype(np.uint8), brain_mask.grid.affine)).fit()

    def compare_with_peer(*, site_count: int, tfce: bool, permutations: int) -> TableRow:
        sites = np.arange(options.scans) % site_count
        confounds = np.c_[age, volume, sites[:, None] == np.arange(1, site_count)]
        design = np.c_[tested_variable, np.ones(len(sites)), confounds]

        def compute_t_statistics(permutations: int) -> np.ndarray:
            test = ContrastTest.from_design(design, np.eye(design.shape[1])[:1])
            maps, neighbor_indices = ChunkedMatrix.from_array(values), masker.neighbor_indices if tfce else None
            return run_permutation_test(maps, test, neighbor_indices, permutations=permutations, tfce=tfce).statistic

        compute_t_statistics(MIN_PERMUTATIONS)  # Load the compiled code.
        t_statistics, seconds = measure_cpu_time(lambda: compute_t_statistics(permutations))
        peer_result, peer_seconds = measure_cpu_time(
            lambda: permuted_ols(
                tested_variable,
                values,
                confounds,
                n_perm=permutations,
                tfce=tfce,
                masker=peer_masker if tfce else None,
                random_state=0,
                verbose=0,
            )
        )
        return {
            "sites": site_count,
            "TFCE": tfce,
            "permutations": permutations,
            "megamorph, CPU s": seconds,
            "nilearn, CPU s": peer_seconds,
            "ratio": peer_seconds / seconds,
            "largest difference in t": float(np.abs(t_statistics - peer_result["t"][0]).max()),
        }

    with threadpool_limits(1):
        rows = [
            compare_with_peer(site_count=1, tfce=False, permutations=options.permutations),
            compare_with_peer(site_count=10, tfce=False, permutations=options.permutations),
            compare_with_peer(site_count=1, tfce=True, permutations=max(options.permutations // 10, MIN_PERMUTATIONS)),
        ]
    print_table(f"{options.scans} scans, {values.shape[1]:,} voxels", rows)


if __name__ == "__main__":
    main()
