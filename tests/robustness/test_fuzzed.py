"""The checks that `fuzz/` runs under atheris, here on seeded bytes."""

import random

import pytest

from robustness import fuzzed_rows
from robustness.choices import Choices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_seeded_bytes(check, cases):
    for seed in range(cases):
        check(Choices(random.Random(seed).randbytes(1024)))


@pytest.mark.parametrize("check", fuzzed_rows.CHECKS)
def test_rows_in_any_container_give_the_naive_batch(check):
    on_seeded_bytes(check, 500)


@pytest.mark.parametrize("name", ["padding", "nulls", "bad_offsets", "packing", "transfer"])
def test_arrow_data_in_any_layout_gives_what_its_lists_give(name):
    pytest.importorskip("pyarrow")
    from robustness import fuzzed_arrow

    on_seeded_bytes(getattr(fuzzed_arrow, name), 200)


@pytest.mark.parametrize("name", ["collating", "stacking", "refusing"])
def test_tensors_of_any_kind_give_what_their_lists_give_or_are_refused(name, capfd):
    pytest.importorskip("torch")
    from robustness import fuzzed_tensors

    on_seeded_bytes(getattr(fuzzed_tensors, name), 400)
    # torch's C interface would print there.
    assert capfd.readouterr().err == ""
