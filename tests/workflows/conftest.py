import numpy as np
import pandas as pd
import pytest

from megamorph import Study
from megamorph.io.object_store import AccessDeniedError, ObjectStore


def make_measures_table(seed=0, row_count=30):
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 80, row_count).round(1)
    measures = {f"m{index}": age / 20 + rng.normal(size=row_count) for index in range(3)}
    ids = [f"sub-x{index:02}" for index in range(row_count)]
    return pd.DataFrame({"participant_id": ids, "age": age, "sex": rng.choice(["F", "M"], row_count), **measures})


@pytest.fixture
def measures_study(client, write_tsv, tmp_path):
    study = Study(tmp_path / "measures.zarr")
    study.add(write_tsv(make_measures_table()), name="fs", measures="m?")
    return study


@pytest.fixture
def make_read_only(monkeypatch):
    """A function that makes every write to a study fail. File modes would not do that for root."""

    def deny_writes(study):
        original = ObjectStore._call_write_guard

        def check_write(store):
            if store == study.store:
                raise AccessDeniedError(f"Access to {store} was denied")
            original(store)

        monkeypatch.setattr(ObjectStore, "_call_write_guard", check_write)

    return deny_writes


@pytest.fixture(scope="session")
def make_measures():
    """A function that returns a seeded table of participants, with age, sex and three measures."""
    return make_measures_table
