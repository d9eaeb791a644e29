"""`max_tokens` for rows that have no plain ids: answers, groups and audio."""

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import trl

RNG = np.random.default_rng(0)


def ids(most):
    return RNG.integers(5, 99, RNG.integers(1, most)).tolist()


PAIRS = [
    {"prompt_ids": ids(60), "chosen_ids": ids(40), "rejected_ids": ids(40)} for _ in range(600)
]
UNPAIRED = [
    {"prompt_ids": ids(60), "completion_ids": ids(40), "KL_completion_ids": ids(40), "label": True}
    for _ in range(600)
]


def containers(rows):
    yield rows
    yield (row for row in rows)
    yield pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize(
    ("kind", "rows", "lines", "options"),
    [
        (trl.DataCollatorForPreference, PAIRS, 2, {}),
        (trl.DataCollatorForPreference, PAIRS, 2, {"max_length": 64, "pad_to_multiple_of": 8}),
        (trl.DataCollatorForReward, PAIRS, 2, {}),
        (trl.DataCollatorForUnpairedPreference, UNPAIRED, 1, {"max_length": 70}),
        (
            trl.DataCollatorForUnpairedPreference,
            [row | {"KL_completion_ids": None} for row in UNPAIRED],
            1,
            {},
        ),
    ],
)
def test_every_answer_counts(kind, rows, lines, options):
    for data in containers(rows):
        batches = list(
            fc.Loader(data, kind(0, return_tensors="np", **options), max_tokens=800, shuffle=True)
        )
        sizes = [max(batch.input_ids.size, np.size(batch.get("KL_input_ids"))) for batch in batches]
        assert 700 < np.mean(sizes) <= max(sizes) <= 800
        assert sum(len(batch.input_ids) for batch in batches) == lines * len(rows)


def test_a_pair_that_can_not_fit_is_named():
    rows = [
        PAIRS[0] | {"prompt_ids": [7]},
        {"prompt_ids": [7] * 40, "chosen_ids": [8], "rejected_ids": [9] * 11},
    ]
    with pytest.raises(
        fc.RowError, match=r"row 1.* 102 tokens in both lines, more than max_tokens=100"
    ):
        fc.Loader(rows, trl.DataCollatorForPreference(0), max_tokens=100)
    with pytest.raises(ValueError, match="no packed layout, so pass max_tokens"):
        fc.Loader(rows, trl.DataCollatorForPreference(0), pack=200)


def test_trls_own_collators_are_measured_too():
    pytest.importorskip("trl")
    from trl.trainer import dpo_trainer, kto_trainer, reward_trainer

    for theirs, ours, rows in (
        (dpo_trainer.DataCollatorForPreference, trl.DataCollatorForPreference, PAIRS),
        (reward_trainer.DataCollatorForPreference, trl.DataCollatorForReward, PAIRS),
        (
            kto_trainer.DataCollatorForUnpairedPreference,
            trl.DataCollatorForUnpairedPreference,
            UNPAIRED,
        ),
    ):
        plans = [
            list(fc.Loader(rows, kind(0), max_tokens=800).batch_sampler) for kind in (theirs, ours)
        ]
        assert plans[0] == plans[1]


def test_rows_of_groups_alone(bert):
    rows = [{"anchor_input_ids": ids(20), "positive_input_ids": ids(90)} for _ in range(600)]
    for data in containers(rows):
        collator = fc.DataCollatorWithPadding(bert, return_tensors="np")
        batches = list(fc.Loader(data, collator, max_tokens=800, shuffle=True))
        assert max(column.size for batch in batches for column in batch.values()) <= 800
        assert sum(len(batch.anchor_input_ids) for batch in batches) == len(rows)


def test_clips_of_1_to_20_seconds_have_under_a_tenth_of_padding():
    from transformers import Wav2Vec2FeatureExtractor

    clip, budget = np.ones(20 * 16_000, np.float32), 160 * 16_000
    rows = [
        {"input_values": clip[:n], "labels": ids(50)} for n in RNG.integers(16_000, len(clip), 500)
    ]
    collator = fc.DataCollatorForSpeech(Wav2Vec2FeatureExtractor(), return_tensors="np")
    sizes = [
        batch.input_values.size
        for batch in fc.Loader(rows, collator, max_tokens=budget, shuffle=True)
    ]
    assert max(sizes) <= budget
    assert sum(len(row["input_values"]) for row in rows) > 0.9 * sum(sizes)


def test_frames_are_counted_and_not_their_features():
    from transformers import SeamlessM4TFeatureExtractor, WhisperFeatureExtractor

    rows = [{"input_features": np.ones((n, 160), np.float32)} for n in (10, 10, 10, 30, 30)]
    collator = fc.DataCollatorForSpeech(SeamlessM4TFeatureExtractor(), return_tensors="np")
    shapes = [batch.input_features.shape for batch in fc.Loader(rows, collator, max_tokens=60)]
    assert shapes == [(2, 30, 160), (3, 10, 160)]
    rows = [{"input_features": np.ones((80, 3000), np.float32)}] * 5
    collator = fc.DataCollatorForSpeech(WhisperFeatureExtractor(), return_tensors="np")
    assert [len(batch.input_features) for batch in fc.Loader(rows, collator, max_tokens=9000)] == [
        3,
        2,
    ]
