"""Tests of reading model files that are padded, malformed or damaged."""

import json
import random
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from megamorph.exceptions import MegamorphError
from megamorph.storage.model_file import read_model_file, write_model_file


@pytest.fixture
def members(tmp_path):
    """The content of each member of a valid model file."""
    parts = {"weights": np.arange(100.0), "small": np.ones(2), "table": pd.DataFrame({"a": [1.5], "b": ["x"]})}
    write_model_file(tmp_path / "valid", {"target": "age"}, parts)
    with zipfile.ZipFile(tmp_path / "valid") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("name", "n_bytes", "message"),
    [("model.json", 2**25, "exceeds the limit"), ("0.npy", 2**28, "exceeds the limit"), ("0.npy", 9, "longer than")],
)
def test_padded_member_is_rejected(tmp_path, members, name, n_bytes, message):
    path = write_archive(tmp_path / "padded", members | {name: members[name] + b" " * n_bytes})
    with pytest.raises(MegamorphError, match=message):
        read_model_file(path)


@pytest.mark.parametrize("depth", [2_000, 1_000_000])
def test_deeply_nested_document_is_rejected(tmp_path, depth):
    parts = '{"list":[' * depth + "]}" * depth
    document = f'{{"megamorph_model": 1, "about": {{}}, "arrays": [], "parts": {parts}}}'
    with pytest.raises(MegamorphError, match="nested too deeply"):
        read_model_file(write_archive(tmp_path / "nested", {"model.json": document}))


def test_mutated_file_raises_only_megamorph_error(tmp_path, members):
    rng = random.Random(0)

    def mutate_value(value):
        if isinstance(value, dict | list) and value and rng.random() < 0.85:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value[key] = mutate_value(value[key])
            return value
        return rng.choice([None, [], {}, "x", -1, 10**30, 1.5, [[1]], {"array": 0}, {"grid": {}}])

    content = (tmp_path / "valid").read_bytes()
    for _ in range(150):
        document = json.dumps(mutate_value(json.loads(members["model.json"])))
        offset = rng.randrange(len(content))
        (tmp_path / "damaged").write_bytes(content[:offset] + rng.randbytes(1) + content[offset + 1 :])
        for path in (tmp_path / "damaged", write_archive(tmp_path / "mutated", members | {"model.json": document})):
            with suppress(MegamorphError):
                about, parts = read_model_file(path)
                assert isinstance(about, dict)
                assert isinstance(parts, dict)
