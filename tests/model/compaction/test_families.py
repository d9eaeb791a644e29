"""No family's gradient differs, on any padding, and the manual lists what each family gets."""

import pytest

import sweep

pytestmark = pytest.mark.filterwarnings("ignore")
DOCUMENTED = sweep.documented()


@pytest.mark.slow
@pytest.mark.parametrize(("head", "family"), sweep.CASES)
def test_a_family_is_exact_and_gets_its_documented_method(head, family):
    assert sweep.best_method(head, family) == DOCUMENTED.get((head, family))


def test_the_engine_serves_most_families():
    assert DOCUMENTED.keys() <= set(sweep.CASES)
    served = {name for (_, name), method in DOCUMENTED.items() if method in ("join", "prefix")}
    assert len(served) >= 140
