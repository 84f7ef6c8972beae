"""The hand-written parsers give a result or a MegamorphError for any input.

Set MEGAMORPH_FUZZ_SECONDS to run each parser for that much CPU time instead of for a few hundred inputs.
"""

import io
import json
import os
import random
import time
import traceback
import zipfile
from functools import cache, partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from megamorph import MegamorphError, load_model
from megamorph.io.tables.columns import find_column
from megamorph.io.tables.query import select_rows
from megamorph.io.tables.read import read_table
from megamorph.stats.glm.design import GlmDesign
from megamorph.stats.glm.formula import parse_formula

MODEL_PATHS = sorted(Path(__file__).parents[1].glob("formats/model-*.model"))
FRAME = pd.DataFrame(
    {
        "age": np.linspace(20, 90, 40),
        "score": [1.5, np.nan, 1e29, -3] * 10,
        "count": [0, 1, 2, 7, 7] * 8,
        "group": pd.array(["AD", "control", None, "MCI", "control"] * 8, dtype="str"),
        "sex": pd.array(["F", "M"] * 20, dtype="str"),
        "scan date": pd.array(["2020-01-31", "1999-12-01", None, "2024-02-29"] * 10, dtype="str"),
        "constant": 1.0,
        "empty": np.nan,
    }
)
COLUMNS = [*(f"`{name}`" for name in FRAME), *FRAME, "Age", "scan_date", "typo", "mean"]
NUMBERS = ["0", "-1", "60", "1.5", "1,5", "1.234,5", "1'000", "1e308", "1e999", "-1e-999", "007", "-9999", "45000"]
NUMBERS += [
    "9" * 400,
    "9" * 5000,
    "\N{MINUS SIGN}3",
    "\N{ARABIC-INDIC DIGIT THREE}",
    "\N{SUPERSCRIPT TWO}",
    "1_0",
    "inf",
]
DATES = ["2020-01-31", "31/01/2020", "01/02/03", "0001-01-01", "9999-12-31", "2020-02-30", "3 Mar 2020", "1.1.20 9:05"]
WORDS = ["AD", "control", "'MCI'", "F", "male", "NA", "n/a", "", " ", "-", "+", "true", "=1+1", "'=A1", "#N/A", '"']
CHARACTERS = [*"()[]`'\",;:*^+-.<>=!~&|\\/\t\n\r\0 09e%{}", "\xa0", "\ufeff", "\u2028", "\xdf", "\U0001f9e0"]
JSON_VALUES = [None, True, 0, -1, 2**63, 1e308, "", "x", [], {}, [[]], {"float": "nan"}, {"list": []}, {"array": "x"}]
JSON_VALUES += [[10**5] * 3, "<U500000000", "V2000000000", "O", "(1000,1000,1000)f8", "M8[s]", {"tuple": [1, 2]}]


def mutate_sequence(rng, sequence, make_fragment):
    """Delete, repeat or replace up to three slices of text or bytes."""
    for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 3])):
        start = rng.randint(0, len(sequence))
        stop = start + rng.choice([0, 1, 1, 4, 30])
        fragment = rng.choice([sequence[:0], sequence[start:stop] * rng.choice([2, 100]), make_fragment()])
        sequence = sequence[:start] + fragment + sequence[stop:]
    return sequence


def mutate_text(rng, text):
    return mutate_sequence(rng, text, lambda: rng.choice(rng.choice([CHARACTERS, CHARACTERS, NUMBERS, WORDS])))


def generate_literal(rng):
    return rng.choice(rng.choice([NUMBERS, DATES, WORDS, COLUMNS]))


def generate_expression(rng, depth=0):
    column, symbol = rng.choice(COLUMNS), rng.choice(["==", "!=", "<", ">=", "="])
    if depth < 4 and rng.random() < 0.3:
        pattern = rng.choice(["{} and {}", "({}) | {}", "not ({} or {})"])
        return pattern.format(generate_expression(rng, depth + 1), generate_expression(rng, depth + 1))
    pattern = rng.choice(["{0} {1} {2}", "{2} {1} {0} <= {3}", "{0} not in [{2}, {3}]", "{0} is not missing"])
    return pattern.format(column, symbol, generate_literal(rng), generate_literal(rng))


def parse_random_expression(rng, _path):
    mask = select_rows(FRAME, mutate_text(rng, generate_expression(rng)))
    assert (mask.dtype, mask.shape) == (bool, (len(FRAME),))


def generate_product(rng):
    columns = rng.choices(COLUMNS if rng.random() < 0.1 else ["age", "score", "count", "group", "sex"], k=3)
    factors = [rng.choice(["{}"] * 6 + ["C({})", "{}^2"]).format(column) for column in columns]
    return rng.choice("::*").join(factors[: rng.choice([1, 1, 1, 1, 2, 3])])


def parse_random_formula(rng, _path):
    resolve_column = partial(find_column, FRAME)
    products = [generate_product(rng) for _ in range(rng.randint(1, 3))]
    terms, categorical = parse_formula(mutate_text(rng, " + ".join(products)), resolve_column)
    table = FRAME.dropna(subset=sorted({column for term in terms for column in term}))
    design = GlmDesign.fit(table, terms, categorical)
    assert np.isfinite(design.build_matrix(table)).all()
    summands = [
        rng.choice(["", "", f"{rng.choice(NUMBERS)} * "]) + product + rng.choice(["", "", "", "[AD]", "[F]", "[7]"])
        for product in rng.choices(products, k=rng.randint(1, 2))
    ]
    contrast = design.parse_contrast(mutate_text(rng, rng.choice([" - ", " + ", "; "]).join(summands)), resolve_column)
    assert np.isfinite(contrast.weights).all()


def parse_random_table(rng, path):
    names = rng.choices(
        ["participant_id", "age", "sex", "exam date", "dob", "session", "", *WORDS], k=rng.randint(1, 5)
    )
    pools = [
        rng.choices(rng.choice([NUMBERS, DATES, WORDS]), k=2) + rng.choices(WORDS, k=rng.randint(0, 1)) for _ in names
    ]
    rows = [names, *([mutate_text(rng, rng.choice(pool)) for pool in pools] for _ in range(rng.randint(0, 8)))]
    text = rng.choice(["\n", "\r\n", "\r"]).join(map(rng.choice("\t\t,;| ").join, rows))
    content = mutate_text(rng, text).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), "replace")
    path.write_bytes(mutate_sequence(rng, content, lambda: rng.randbytes(2)) if rng.random() < 0.2 else content)
    frame = read_table(path).frame
    assert frame.columns.is_unique
    assert not np.isinf(frame.select_dtypes("number").to_numpy(float)).any()


@cache
def read_model_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def mutate_document(rng, node):
    """Return a copy of a JSON value in which one descendant is replaced or deleted."""
    if not node or not isinstance(node, dict | list) or rng.random() < 0.06:
        return rng.choice(JSON_VALUES)
    node, key = node.copy(), rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.04:
        del node[key]
    else:
        node[key] = mutate_document(rng, node[key])
    return node


def parse_random_model(rng, path):
    members = dict(read_model_members(rng.choice(MODEL_PATHS)))
    if rng.random() < 0.7:
        members["model.json"] = json.dumps(mutate_document(rng, json.loads(members["model.json"])))
    else:
        name = rng.choice(list(members))
        header = mutate_sequence(rng, members[name][:128], lambda: rng.choice([b"9" * 9, b"O", rng.randbytes(1)]))
        members[name] = header + members[name][128:]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    content = buffer.getvalue()
    if rng.random() < 0.2:  # The archive's directory is at its end.
        content = content[:-2000] + mutate_sequence(rng, content[-2000:], lambda: rng.randbytes(1))
    path.write_bytes(content)
    assert isinstance(load_model(path).about, dict)


@pytest.mark.parametrize(
    "parse_random_input", [parse_random_expression, parse_random_formula, parse_random_table, parse_random_model]
)
def test_parser_raises_only_clear_errors(parse_random_input, tmp_path):
    if seconds := os.environ.get("MEGAMORPH_FUZZ_SECONDS"):
        deadline = time.process_time() + float(seconds)
        seeds = takewhile(lambda _: time.process_time() < deadline, count())
    else:
        seeds = range(200)
    accepted_count, rejected_count, failures = 0, 0, {}
    for seed in seeds:
        try:
            parse_random_input(random.Random(seed), tmp_path / "input.csv")
            accepted_count += 1
        except MegamorphError:
            rejected_count += 1
        except Exception as error:
            location = traceback.extract_tb(error.__traceback__)[-1]
            failures.setdefault(f"{location.filename}:{location.lineno}", f"seed {seed}: {error!r:.200}")
    print(f"{accepted_count} inputs were accepted, and {rejected_count} rejected")
    assert not failures, json.dumps(failures, indent=1)
    assert min(accepted_count, rejected_count) > 0
