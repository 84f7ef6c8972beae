import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megamorph.exceptions import MegamorphError
from megamorph.stats.glm.design import GlmDesign
from megamorph.stats.glm.formula import parse_formula

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "group": np.repeat(["AD", "MCI-late", "control"], 20),
        "sex": ["F", "M"] * 30,
        "age": RNG.uniform(50, 90, 60),
        "scanner": RNG.integers(1, 4, 60).astype(float),
        "CSF tau": RNG.random(60),
    }
)
TOKENS = [*"+-*:;^2[]`() ", "age", "group", "AD", "control", "mean", "C(", "0.5"]


def fit_design(formula, table=TABLE):
    return GlmDesign.fit(table, *parse_formula(formula))


def estimate_contrast(design, contrast, values):
    return design.parse_contrast(contrast).weights @ np.linalg.lstsq(design.build_matrix(TABLE), values)[0]


def test_parse_formula_adds_lower_order_terms():
    terms, categorical_columns = parse_formula("group * age^2 + C(scanner) + `CSF tau`")
    assert set(terms) == {
        *[("age",), ("group",), ("age", "age"), ("age", "group"), ("age", "age", "group")],
        *[("scanner",), ("CSF tau",)],
    }
    assert categorical_columns == {"scanner"}


@pytest.mark.parametrize(
    ("contrast", "expected"),
    [
        ("group[AD] - group[control]", -9),
        ("0.5*group[AD] + .5 group[MCI-late] - group[control]", -7.5),
        ("group[AD]:age - age:group[control]", 1),
        ("-age", -0.5 - 1 / 3),
        ("sex", 2),
        ("mean", 6),
    ],
)
def test_contrast_recovers_planted_effect(contrast, expected):
    group_means = TABLE["group"].map({"AD": 1, "MCI-late": 4, "control": 10})
    age_slopes = 0.5 + (TABLE["group"] == "AD")
    values = group_means + age_slopes * (TABLE["age"] - TABLE["age"].mean()) + 2 * (TABLE["sex"] == "M")
    assert estimate_contrast(fit_design("group * age + sex"), contrast, values) == pytest.approx(expected)


def test_main_effect_name_states_level_order():
    design = fit_design("group * age + sex")
    assert design.parse_contrast("sex").name == "sex[M] - sex[F]"
    assert design.parse_contrast("-sex").name == "sex[F] - sex[M]"


def test_interaction_name_states_level_order():
    design = fit_design("sex * age")
    assert estimate_contrast(design, "sex:age", TABLE["age"] * (TABLE["sex"] == "M")) == pytest.approx(1)
    assert design.parse_contrast("sex:age").name == "(sex[M] - sex[F]):age"
    assert design.parse_contrast("-sex:age").name == "-(sex[M] - sex[F]):age"


def test_f_contrast_keeps_independent_rows():
    design = fit_design("group + age + C(scanner)")
    assert len(design.parse_contrast("group").weights) == 2
    assert len(design.parse_contrast("group; age; group[AD] - group[control]").weights) == 3
    assert len(design.parse_contrast("scanner[1] - scanner[3]").weights) == 1


@pytest.mark.parametrize(
    ("contrast", "message"),
    [
        ("group[AD]", "must sum to 0"),
        ("group[AD] - group[FTD]", "one of the levels AD, MCI-late, control"),
        ("sex", "not a term of the design"),
        ("age[60]", "has no levels"),
        ("age - age", "weights cancel"),
        ("age age", "Cannot parse"),
        ("", "Cannot parse"),
    ],
)
def test_invalid_contrast_error_names_cause(contrast, message):
    with pytest.raises(MegamorphError, match=message):
        fit_design("group + age").parse_contrast(contrast)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + months", "rank-deficient: age and months are collinear"),
        ("sex + group + clinic", "rank-deficient: group and clinic are collinear"),
        ("age + one", "one is constant across all"),
        ("name + age", "name alone has 59"),
        ("group * drug", "rank-deficient"),
        ("age ~ sex", "only the right-hand side"),
        ("sex^2", "to a power"),
        ("__import__('os')", "Cannot parse"),
    ],
)
def test_invalid_design_error_names_cause(formula, message):
    table = TABLE.assign(
        months=TABLE["age"] * 12,
        clinic=TABLE["group"] == "AD",
        one=1,
        name=TABLE.index.astype(str),
        drug=(TABLE["group"] == "AD") & (TABLE["sex"] == "F"),
    )
    with pytest.raises(MegamorphError, match=message):
        fit_design(formula, table)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TOKENS)).map("".join))
def test_arbitrary_text_parses_or_is_quoted_in_error(text):
    try:
        parse_formula(text)
    except MegamorphError as error:
        assert repr(text) in str(error)  # noqa: PT017
    try:
        weights = fit_design("group * age").parse_contrast(text).weights
    except MegamorphError as error:
        assert repr(text) in str(error)  # noqa: PT017
    else:
        assert np.linalg.matrix_rank(weights) == len(weights)
