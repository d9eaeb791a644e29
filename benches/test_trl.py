"""`fastcollate.trl` beside trl's own collators, on medium batches."""

from functools import partial

import numpy as np
import pytest
from trl.trainer import dpo_trainer, kto_trainer, reward_trainer, sft_trainer

import fastcollate.trl
from workloads import pairs, prompted_pairs, supervised


def packs():
    rows = supervised()
    return [
        {name: [x for row in pack for x in rows[row][name]] for name in rows[0]}
        | {"seq_lengths": [len(rows[row]["input_ids"]) for row in pack]}
        for pack in fastcollate.plan_packing([len(row["input_ids"]) for row in rows], 2048)
    ]


def unpaired():
    names = {
        "prompt_ids": "prompt_ids",
        "completion_ids": "chosen_ids",
        "KL_completion_ids": "rejected_ids",
    }
    return [
        {new: row[old] for new, old in names.items()} | {"label": True} for row in prompted_pairs()
    ]


KTO = (
    fastcollate.trl.DataCollatorForUnpairedPreference,
    kto_trainer.DataCollatorForUnpairedPreference,
)
SFT = fastcollate.trl.DataCollatorForLanguageModeling, sft_trainer.DataCollatorForLanguageModeling
DPO = fastcollate.trl.DataCollatorForPreference, dpo_trainer.DataCollatorForPreference
REWARD = fastcollate.trl.DataCollatorForReward, reward_trainer.DataCollatorForPreference
CASES = {
    "SFT": (SFT, supervised, {}),
    "SFT, padding-free": (SFT, supervised, {"padding_free": True}),
    "SFT, in packs of 2,048": (SFT, packs, {}),
    "DPO": (DPO, prompted_pairs, {}),
    "KTO": (KTO, unpaired, {}),
    "reward": (REWARD, pairs, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_trl(race, case):
    kinds, make_rows, options = CASES[case]
    rows = make_rows()
    ours, theirs = (partial(kind(0, **options), rows) for kind in kinds)
    batch, expected = ours(), theirs()
    assert list(batch) == list(expected)
    for name, column in expected.items():
        np.testing.assert_array_equal(np.asarray(batch[name]), np.asarray(column), strict=True)
    race(
        f"trl's {case}, medium",
        {"fastcollate": ours, "trl": theirs},
        {"trl": 50 if case == "KTO" else 20},
    )
