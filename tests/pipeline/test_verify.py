import json
import os

import numpy as np
import pytest

from megamorph.anatomy.registration.template import TEMPLATE_ITERATION_COUNT
from megamorph.pipeline.feature_sets import get_default_feature_names
from megamorph.storage.store import CorruptDataError
from megamorph.workflows.cohort.selection import select_cohort


def find_first_file(study, pattern):
    return min(study.store.directory.glob(pattern))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize(
    ("pattern", "corrupt_file", "expected_work"),
    [
        ("images/1/*/c.*", os.unlink, {"read_scan": 1}),
        ("segmentations/1/*/c.*", flip_bit, {"segment": 1}),
        ("registrations/1/zarr.json", truncate_file, {"register": 1, "feature_vectors": 1}),
        ("features/*/c.1.0", os.unlink, {"feature_vectors": 1}),
        ("template/round-*/maps/c.*", os.unlink, {"contribute": 4 * TEMPLATE_ITERATION_COUNT}),
        ("kernels/*/0-0/zarr.json", os.unlink, {}),
        ("kernels/*/reference/*/c.*", flip_bit, {}),
    ],
)
def test_verify_finds_corruption_and_next_run_repairs_it(
    small_study, run_stages, cli, image_work_counts, read_kernels, pattern, corrupt_file, expected_work
):
    expected_kernels = read_kernels(small_study)
    path = find_first_file(small_study, pattern)
    corrupt_file(path)
    result = cli("verify", small_study, "--json")
    (damaged_item,) = json.loads(result.stdout)["damaged"]
    assert result.exit_code == 1
    assert path.is_relative_to(small_study.store.directory / damaged_item["what"])
    run_stages(small_study)
    assert image_work_counts == expected_work
    assert small_study.verify() == []
    np.testing.assert_array_equal(read_kernels(small_study), expected_kernels)


@pytest.mark.parametrize("corrupt_file", [os.unlink, flip_bit, truncate_file])
def test_reading_corrupt_chunk_raises(small_study, cli, tmp_path, corrupt_file):
    name = get_default_feature_names(small_study.context.read_snapshot())[0]
    for pattern in (f"features/{name}/c.2.0", "segmentations/2/*/c.*"):
        corrupt_file(find_first_file(small_study, pattern))
    with pytest.raises(CorruptDataError, match=r"Study\.verify"):
        small_study.dataset[f"features_{name}"].compute()
    result = cli("export", small_study, "tissues", tmp_path / "out")
    assert result.exit_code == 2
    assert "megamorph verify" in result.stderr


def test_altered_phenotypes_and_missing_manifest_raise(small_study, cohort_frame, write_tsv):
    path = small_study.store.directory / "phenotypes/zarr.json"
    path.write_text(path.read_text().replace('"M"', '"F"'))
    with pytest.raises(CorruptDataError, match="phenotypes"):
        select_cohort(small_study.context)
    (small_study.store.directory / "rows/zarr.json").unlink()
    with pytest.raises(CorruptDataError, match="list of scans"):
        small_study.ingest(write_tsv(cohort_frame[2:6]))
