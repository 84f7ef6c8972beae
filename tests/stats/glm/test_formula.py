"""Tests of the formula and contrast parsers on arbitrary text."""

import random
from contextlib import suppress

from megamorph.exceptions import MegamorphError
from megamorph.stats.glm.formula import parse_contrast_row, parse_formula

TOKENS = ["age", "sex", "mean", "C(", "C(sex)", "[F]", "^2", "`a b`", "0.5", "1e999", *"()[]`^+-*:;~. \0é²٣"]


def test_random_tokens_raise_only_megamorph_error():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices(TOKENS, k=rng.randrange(7)))
        with suppress(MegamorphError):
            assert parse_formula(text)[0]
        with suppress(MegamorphError):
            assert parse_contrast_row(text, 0, [(), ("age",), ("sex",)], str)[0]
