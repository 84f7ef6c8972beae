"""The volumes of significant grey-matter loss and gain in a processed study, at a family-wise error of 5%.

For age in healthy adults, any gain is an artifact. In the demo, `--demo` also prints the significant volume outside
the neighbourhood of the planted region.
"""

import argparse
from pathlib import Path

from measurement import print_table

from megamorph import Study
from megamorph.geometry import Grid
from megamorph.simulate.cohort import REGIONS

NEIGHBORHOOD_MM = 12  # one and a half times the smoothing width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--demo", action="store_true", help="test diagnosis, adjusted for age, as the demo does")
    parser.add_argument("--permutations", type=int, default=1000)
    options = parser.parse_args()

    target, confound, tissues = ("diagnosis", "age", ["gm"]) if options.demo else ("age", "sex", [])
    result = Study(options.study, workers=1).vbm(
        target, confounds=[confound], tissues=tissues, permutations=options.permutations, tfce=False
    )
    image = result.maps["gm_t_fwe"]
    t, grid = image.get_fdata(), Grid(image.shape, image.affine)
    masks = {"loss": t < 0, "gain": t > 0}
    if options.demo:
        distance_mm = REGIONS[0].compute_signed_distance(grid.compute_coordinates())
        masks[f"over {NEIGHBORHOOD_MM} mm from the planted region"] = (t != 0) & (distance_mm > NEIGHBORHOOD_MM)
    rows = [{"grey matter": name, "ml": mask.sum() * grid.voxel_mm3 / 1000} for name, mask in masks.items()]
    print_table(f"Significant effects of {target}", rows)


if __name__ == "__main__":
    main()
