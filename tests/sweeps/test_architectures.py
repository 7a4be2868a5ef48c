"""A seeded sample of the architectures that docs/models.md lists, against what it says of them."""

import random

import pytest

from sweeps.architecture_sweep import FAULTS, PAGE, judge, page, read_page

RESULTS = read_page(PAGE.read_text())


@pytest.mark.parametrize("case", random.Random(0).sample(sorted(RESULTS), 5), ids="-".join)
def test_a_sample_fares_as_the_page_says(case):
    stated = {column: verdict for column, verdict in RESULTS[case].items() if verdict}
    found = judge(*case, list(stated))
    assert {column: verdict for column, (verdict, _) in found.items()} == stated, found


def test_the_page_is_generated_and_lists_no_fault():
    assert page(RESULTS) == PAGE.read_text()
    assert not [case for case, verdicts in RESULTS.items() if set(verdicts.values()) & set(FAULTS)]
