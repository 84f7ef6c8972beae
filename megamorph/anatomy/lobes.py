"""Approximate names for parts of the brain, from MNI coordinates."""

import numpy as np

from megamorph._utils.formatting import join_with_and

# Points of the right hemisphere. Any other point belongs to the region of the nearest one.
_LANDMARKS_MM = {
    "frontal lobe": [
        (12, 50, -10),
        (35, 42, -5),
        (15, 45, 30),
        (45, 18, 18),
        (12, 10, 55),
        (40, -2, 45),
        (15, 20, -15),
    ],
    "parietal lobe": [(12, -45, 60), (40, -40, 50), (55, -32, 32), (40, -65, 38), (10, -60, 38)],
    "temporal lobe": [(42, 10, -32), (28, -12, -25), (56, -15, -8), (52, -25, -24), (55, -48, 0), (35, -42, -14)],
    "occipital lobe": [(12, -88, 0), (38, -80, 2), (20, -85, 25), (15, -65, 0)],
    "cerebellum": [(12, -58, -25), (35, -55, -38), (25, -75, -35), (18, -55, -50)],
    "deep brain": [(14, -15, 8), (20, 2, 2), (10, -25, 22)],
    "brainstem": [(2, -24, -15), (2, -26, -35), (2, -38, -55)],
}
_POINTS_MM = np.concatenate(list(_LANDMARKS_MM.values()))
_POINT_NAMES = np.repeat(list(_LANDMARKS_MM), [len(points) for points in _LANDMARKS_MM.values()])
_MAX_NAMED_REGIONS = 2
_MIN_RELATIVE_COUNT = 0.4  # of the points in a further region or on the other side, for it to be named too
_MAX_POINT_COUNT = 2000


def describe_location(points: np.ndarray) -> str:
    """Name the side and lobe of most of the MNI `points`, as in "left temporal lobe". No points give ""."""
    points = points[:: len(points) // _MAX_POINT_COUNT + 1]
    mirrored = np.c_[np.abs(points[:, 0]), points[:, 1:]]
    point_names = _POINT_NAMES[np.square(mirrored[:, None] - _POINTS_MM).sum(axis=-1).argmin(axis=1)]
    names, counts = np.unique(point_names, return_counts=True)
    descriptions = []
    for index in np.argsort(-counts, kind="stable")[:_MAX_NAMED_REGIONS]:
        if counts[index] >= _MIN_RELATIVE_COUNT * counts.max():
            left_count = int((points[point_names == names[index], 0] < 0).sum())
            side_counts = {"left": left_count, "right": counts[index] - left_count}
            min_count = _MIN_RELATIVE_COUNT * max(side_counts.values())
            sides = [side for side, count in side_counts.items() if count >= min_count]
            descriptions.append(f"{sides[0] if len(sides) == 1 else 'bilateral'} {names[index]}")
    return join_with_and(descriptions) if descriptions else ""
