import numpy as np
import pytest

from fastcollate import RowError, gather
from reference import needs_torch, values


def test_widths_are_padded_and_repeats_removed_in_one_process():
    steps = [
        {"id": ["b", "a"], "labels": np.array([[1], [2]], np.uint8), "logits": np.ones((2, 1, 1))},
        {
            "id": ["c", "a"],
            "labels": np.array([[3, 4], [2, 0]], np.uint8),
            "logits": np.ones((2, 2, 1)),
        },
    ]
    assert values(gather(steps, by="id")) == {
        "id": ["a", "b", "c"],
        "labels": [[2, -100], [1, -100], [3, 4]],
        "logits": [[[1], [0]], [[1], [0]], [[1], [1]]],
    }
    assert gather(steps)["id"] == ["b", "a", "c", "a"]
    assert gather([]) == {}


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([{"x": [1], "y": [1, 2]}], {}, "step 0: the columns differ in their number of rows"),
        ([{"x": [1]}, {"y": [1]}], {}, "step 1 has the columns"),
        ([{"loss": np.float32(1)}], {}, "step 0, column 'loss': a single"),
        ([{"x": [1]}], {"by": "index"}, "by='index' names no column"),
        ([{"x": np.ones((1, n))} for n in (1, 2)], {"pad_values": {"x": None}}, "never to pad"),
    ],
)
def test_outputs_that_do_not_add_up_are_refused(steps, options, message):
    with pytest.raises(ValueError, match=message):
        gather(steps, **options)


@needs_torch
def test_tensors_keep_their_dtype():
    import torch

    logits = torch.tensor([[0.1, 3.0]], dtype=torch.bfloat16, requires_grad=True)
    whole = gather([{"logits": logits}, {"logits": logits[:, :1]}])["logits"]
    assert whole.dtype == torch.bfloat16
    assert whole.tolist() == [logits[0].tolist(), [logits[0, 0].item(), 0]]


@pytest.mark.slow
@needs_torch
def test_two_ranks_get_the_same_result_or_the_same_error(tmp_path):
    from processes import gatherings, on_two_ranks

    for results in on_two_ranks(gatherings, tmp_path):
        assert values(results["sampled"]) == {
            "index": [0, 1, 2, 3, 4],
            "tokens": [[n] * (n + 1) + [-1] * (4 - n) for n in range(5)],
            "score": [0, 0.5, 1, 1.5, 2],
            "text": list("01234"),
        }
        assert results["idle"] == {"x": ["a"]}
        assert results["names"] == "rank 1 has the columns ['x1'], but rank 0 ['x0']"
        assert "rank 1, column 'x': 1-D arrays of float32" in results["dtypes"]
        assert "rank 1, step 0, column 'x'" in results["one bad"]
        assert "rank 1, an output can't be sent" in results["unsendable"]


def test_large_keys_stay_distinct():
    keys = [2**63 + 2, 5, 2**63 + 1]
    assert gather([{"hash": keys}], by="hash") == {"hash": [5, 2**63 + 1, 2**63 + 2]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [([1, "1"], "can't be sorted"), ([np.nan, 1], "NaN"), (np.array([np.nan] * 2), "NaN")],
)
def test_keys_that_would_merge_different_rows_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        gather([{"key": keys}], by="key")


def test_a_generator_of_steps_may_reuse_its_array():
    buffer = np.zeros(1)
    assert gather({"n": np.add(buffer, 1, buffer)} for _ in range(3))["n"].tolist() == [1, 2, 3]


def test_an_error_in_a_generator_of_steps_keeps_its_traceback():
    with pytest.raises(ValueError, match="rank 0, ZeroDivisionError") as caught:
        gather({"x": [1 / n]} for n in (1, 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_generator_of_steps_may_refill_nested_lists():
    def steps():
        tokens, extra = [0], {"spans": [[0]]}
        for tokens[0] in range(2):
            extra["spans"][0][0] = tokens[0]
            yield {"tokens": [tokens], "extra": np.array([extra])}

    assert gather(steps()) == {"tokens": [[0], [1]], "extra": [{"spans": [[n]]} for n in (0, 1)]}


def test_a_step_is_read_through_its_own_getitem():
    class Doubling(dict):
        def __getitem__(self, name):
            return 2 * super().__getitem__(name)

    assert gather([Doubling(x=np.array([1, 2]))])["x"].tolist() == [2, 4]


def test_rows_of_a_data_frame_are_steps_or_cells():
    frame = pytest.importorskip("pandas").DataFrame({"id": [["a", "b"], ["c"]], "n": [[1, 2], [3]]})
    assert gather(frame.iloc[n] for n in (0, 1)) == {"id": ["a", "b", "c"], "n": [1, 2, 3]}
    (row,) = gather([{"rows": [frame.iloc[1]]}])["rows"]
    frame.iloc[1]["n"].append(4)
    assert row.to_dict() == {"id": ["c"], "n": [3]}


def test_masked_values_do_not_become_numbers():
    scores = np.ma.array([1, 2], mask=[0, 1])
    with pytest.raises(ValueError, match=r"column 'x': has masked values.*filled.*tolist"):
        gather([{"x": scores}])
    assert gather([{"x": scores.filled(-1)}])["x"].tolist() == [1, -1]
    assert gather([{"x": scores.tolist()}]) == {"x": [1, None]}


def test_a_single_value_may_be_repeated_and_integers_may_replace_nan():
    step = {"key": [np.nan, 0.5], "index": [1, 0]}
    with pytest.raises(ValueError, match="repeat it"):
        gather([step | {"loss": 0.25}])
    with pytest.raises(RowError, match="sort by a column of integers"):
        gather([step], by="key")
    whole = gather([step | {"loss": [0.25] * 2}], by="index")
    assert (whole["index"], whole["loss"]) == ([0, 1], [0.25, 0.25])
