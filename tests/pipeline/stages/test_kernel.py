import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from megamorph.pipeline.stages import kernel as kernel_stage
from megamorph.pipeline.stages import kernel_tiles
from megamorph.storage.arrays import features, kernels
from megamorph.storage.feature_sets import write_feature_set_entry
from megamorph.storage.layout import get_feature_set_stage
from megamorph.storage.records import Record, hash_values, write_record
from megamorph.workflows.ingest import add_manifest_rows
from megamorph.workflows.preprocess import update_kernels


@pytest.fixture
def vectors(client, monkeypatch):
    """Vectors by scan ID that share a large offset, and span several tiles and blocks."""
    monkeypatch.setattr(kernels, "TILE_SIZE", 8)
    values = 1000 + np.random.default_rng(0).normal(size=(30, 2 * features.BLOCK_SIZE + 77))
    return {f"s{index:02}": row.astype(np.float32) for index, row in enumerate(values)}


def store_vectors(study, vectors):
    """Store `vectors` as the feature set "x"."""
    scan_ids = list(vectors)
    with study.context.acquire_lease("test", create=True):
        entries = add_manifest_rows(
            study.context, pd.DataFrame({"participant_id": scan_ids, "session_id": ""}, scan_ids)
        )
        write_feature_set_entry(study.store, "x", {"kind": "surfaces"})
        for scan_id, entry in entries.items():
            checksum_record = features.write_feature_vector(study.store, "x", entry.row_index, vectors[scan_id])
            record = Record(hash_values(checksum_record), 0, {"features": {"x": checksum_record}})
            write_record(study.store, get_feature_set_stage("x"), entry.row_index, record)


def center_kernel(kernel):
    return kernel - kernel.mean(0) - kernel.mean(1)[:, None] + kernel.mean()


def assert_kernel_matches_float64_product(study, vectors):
    scan_ids = list(np.random.default_rng(1).permutation(list(vectors)))
    snapshot = update_kernels(study.context, ["x"])
    kernel = snapshot.read_kernel("x", scan_ids)
    values = np.array([vectors[scan_id] for scan_id in scan_ids], np.float64)
    expected = (values - values.mean(0)) @ (values - values.mean(0)).T
    np.testing.assert_allclose(center_kernel(kernel.astype(np.float64)), expected, atol=1e-6 * expected.max())
    np.testing.assert_array_equal(snapshot.read_kernel("x", scan_ids[:5], scan_ids[3:]), kernel[:5, 3:])


def test_tiled_kernel_matches_float64_product(vectors, tmp_path):
    study = Study(tmp_path)
    store_vectors(study, vectors)
    assert_kernel_matches_float64_product(study, vectors)


def test_update_multiplies_only_new_and_changed_rows(vectors, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_stage, "_REFERENCE_SAMPLE_SIZE", 4)
    study = Study(tmp_path)
    store_vectors(study, dict(list(vectors.items())[:28]))
    study.kernel()
    product_counts, compute_inner_products = [], kernel_tiles.compute_inner_products

    def compute_and_count(*arguments):
        products = compute_inner_products(*arguments)
        product_counts.append(products.size)
        return products

    monkeypatch.setattr(kernel_tiles, "compute_inner_products", compute_and_count)
    vectors["s12"] = vectors["s12"][::-1]
    store_vectors(study, vectors)
    study.remove("s20")
    del vectors["s20"]
    assert_kernel_matches_float64_product(study, vectors)
    assert 3 * 26 <= sum(product_counts) <= 3 * 29


def test_removing_scan_of_reference_sample_deletes_kernel(vectors, tmp_path):
    study = Study(tmp_path)
    store_vectors(study, vectors)
    study.kernel()
    study.remove("s00")
    assert not list(tmp_path.glob("kernels/x/*/"))
    del vectors["s00"]
    assert_kernel_matches_float64_product(study, vectors)
