"""A seed gives the masks that it gave in the first release."""

import pytest

from released import masks
from released.stored import read

pytestmark = pytest.mark.filterwarnings("ignore:.*returns no attention_mask")
MASKS, IN_LOADERS, STATES = read("masks"), read("masks-in-loaders"), read("collator-states")


@pytest.mark.parametrize("case", masks.CASES)
def test_a_seed_gives_the_released_masks_in_each_batch_and_epoch(case):
    assert masks.two_epochs(case) == MASKS[case]


@pytest.mark.parametrize("case", masks.LOADER_CASES)
def test_a_loader_draws_the_released_masks(case):
    assert masks.two_epochs_in_a_loader(case) == IN_LOADERS[case]


@pytest.mark.parametrize("names_epoch", [False, True])
@pytest.mark.parametrize("case", masks.STATE_CASES)
def test_a_released_state_continues_with_the_masks_that_followed_it(case, names_epoch):
    collator = masks.collator_for(case)
    collator.load_state_dict(STATES[case]["state"])
    if names_epoch:
        collator.set_epoch(2)
    assert masks.draw(collator, case) == STATES[case]["next"]
