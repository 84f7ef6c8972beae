import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, Study
from megamorph.pipeline.feature_sets import TableFeatureSet, get_feature_set, parse_feature_set, registry
from megamorph.pipeline.feature_sets.request import FeatureSetRequest
from megamorph.pipeline.table_features import compute_row_features, read_prediction_rows


class TextLengthFeatureSet(TableFeatureSet[str]):
    """A new kind of feature set, whose one feature is the length of the text in the column "note"."""

    kind = "text_length"

    @property
    def input_columns(self):
        return ["note"]

    def extract_values(self, table):
        return table["note"]

    def get_hash_inputs(self, value, orientation):
        return (value,)

    def compute_vector(self, value, orientation, scan=None):
        return np.array([len(value)], np.float32)


def test_new_kind_needs_only_one_class(client, write_tsv, tmp_path, monkeypatch):
    description = {"kind": TextLengthFeatureSet.kind}
    monkeypatch.setitem(registry._CLASSES_BY_KIND, TextLengthFeatureSet.kind, TextLengthFeatureSet)
    monkeypatch.setattr(FeatureSetRequest, "build_description", lambda *_: (description, []))
    table = write_tsv(pd.DataFrame({"participant_id": ["a", "b", "c"], "note": ["x", "xxx", "xxxxx"]}))
    study = Study(tmp_path / "study")
    study.add(table, name="length", measures="note")
    study.kernel()
    assert "note" not in study.phenotypes
    np.testing.assert_array_equal(study.dataset["kernel_length"], np.outer([-2, 0, 2], [-2, 0, 2]))
    row = read_prediction_rows(table, {"length": description}).frame.loc["b"].to_dict()
    assert compute_row_features(row, ["length"], {"length": description}, None).vectors["length"] == [3]


def test_unknown_kind_is_rejected():
    with pytest.raises(MegamorphError, match="'tracts' is of the unknown kind 'fibres'"):
        parse_feature_set("tracts", {"kind": "fibres"})


def test_value_names_expand_alleles():
    description = {"kind": "measures", "columns": ["tau", "apoe"], "alleles": {"apoe": ["3", "4"]}}
    assert get_feature_set("csf", {"csf": description}).get_value_names() == ["tau", "apoe 3", "apoe 4"]
