"""A seeded sample of the architectures that docs/models.md lists, against what it says of them."""

import random

import pytest

from covering import covering
from sweeps.architecture_sweep import FAULTS, PAGE, UNCOUNTED, judge, page, read_page

RESULTS = read_page(PAGE.read_text())
TEXT_MODELS = sorted(case for case in RESULTS if case[0] in ("causal", "masked", "seq2seq"))


@pytest.mark.parametrize(
    ("task", "name", "column"),
    covering(random.Random(0).sample(TEXT_MODELS, 4), ["zero3", "tp", "pp"], slow=2),
)
@pytest.mark.slow
def test_a_sample_fares_as_the_page_says(task, name, column):
    verdict, reason = judge(task, name, [column])[column]
    assert verdict == RESULTS[task, name][column].replace(UNCOUNTED, "right"), reason


def test_the_page_is_generated_and_lists_no_fault():
    assert page(RESULTS) == PAGE.read_text()
    assert not [case for case, verdicts in RESULTS.items() if set(verdicts.values()) & set(FAULTS)]
