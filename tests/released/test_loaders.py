"""A loader gives the batches that it gave in the first release, and loads that release's states."""

import copy

import pytest

from released import loaders
from released.stored import read

pytestmark = pytest.mark.filterwarnings("ignore:.*of the rows over")
NUMBERED, STREAMS = read("loaders"), read("streams")


@pytest.fixture
def source(request):
    if "dataset" in request.param:
        pytest.importorskip("datasets")
    return request.param


def rest_of_the_epoch(case, source, state):
    """On each rank, from the state that rank 0 saved."""
    ranks = loaders.loaders_for(case, source)
    for loader in ranks:
        loader.load_state_dict(copy.deepcopy(state))
    return [loaders.one_pass(loader) for loader in ranks]


def batches_after_the_state(stored):
    return [second[stored["step"] :] for _, second in stored["batches"]]


@pytest.mark.parametrize("source", loaders.NUMBERED, indirect=True)
@pytest.mark.parametrize("case", loaders.CASES)
def test_each_rank_gets_the_released_batches_in_each_epoch(case, source):
    assert loaders.two_epochs(case, source) == NUMBERED[case]["batches"]


@pytest.mark.parametrize("source", loaders.NUMBERED, indirect=True)
@pytest.mark.parametrize("case", loaders.CASES)
def test_a_released_state_resumes_with_the_rest_of_its_epoch(case, source):
    stored = NUMBERED[case]
    assert rest_of_the_epoch(case, source, stored["state"]) == batches_after_the_state(stored)


@pytest.mark.parametrize("source", loaders.STREAMS, indirect=True)
@pytest.mark.parametrize("case", loaders.STREAM_CASES)
def test_a_stream_gives_each_rank_the_released_batches_in_each_epoch(case, source):
    assert loaders.two_epochs(case, source) == STREAMS[case]["batches"]


@pytest.mark.parametrize("source", loaders.STREAMS, indirect=True)
@pytest.mark.parametrize("case", loaders.STREAM_CASES)
def test_a_released_state_of_a_stream_resumes_with_the_rest_of_its_epoch(case, source):
    stored = STREAMS[case]
    rest = rest_of_the_epoch(case, source, stored["states"][source])
    assert rest == batches_after_the_state(stored)


@pytest.mark.filterwarnings("ignore")
def test_a_state_planned_without_the_passages_resumes_with_each_remaining_row_once():
    stored, loader = read("passages"), loaders.loader_of_passages()
    loader.load_state_dict(stored["state"])
    rest = [number for batch in loader for number in loaders.row_numbers(batch)]
    assert sorted(stored["seen"] + rest) == list(range(loaders.COUNT))
