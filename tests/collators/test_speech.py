"""Speech batches equal what the processor's own `pad` gives."""

import copy
import functools
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest
import transformers

import fastcollate as fc
from fastcollate import DataCollatorForSpeech
from reference import REFERENCED, listed, values

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"
CLIPS = [np.random.default_rng(n).normal(0, 0.1, n).astype(np.float32) for n in (4000, 6500, 2900)]
TEXTS = ["A CAT", "NO", "THE DOG RAN"]


@functools.cache
def processor_of(name):
    return transformers.AutoProcessor.from_pretrained(name)


def features_of(extractor, **options):
    """One row for each clip, without the axis of the batch."""
    made = [extractor(clip, sampling_rate=16_000, **options) for clip in CLIPS]
    return [{name: np.asarray(cells[0]) for name, cells in one.items()} for one in made]


@functools.cache
def rows_of(name):
    processor = processor_of(name)
    labels = processor.tokenizer(TEXTS).input_ids
    rows = features_of(processor.feature_extractor)
    return [row | {"labels": ids} for row, ids in zip(rows, labels, strict=True)]


def by_the_processor(processor, rows, tensors):
    audio = [{name: cell for name, cell in row.items() if name != "labels"} for row in rows]
    batch = dict(processor.feature_extractor.pad(audio, return_tensors=tensors))
    text = processor.tokenizer.pad({"input_ids": [row["labels"] for row in rows]})
    return batch, np.where(text["attention_mask"], text["input_ids"], -100).tolist()


def assert_equal(batch, expected):
    """As `assert_same`, without making lists of so many numbers."""
    assert list(batch) == list(expected)
    for name, column in expected.items():
        assert type(batch[name]) is type(column)
        np.testing.assert_array_equal(np.asarray(batch[name]), np.asarray(column), strict=True)


def converted(convert):
    return lambda rows: [
        {name: cell if name == "labels" else convert(cell) for name, cell in row.items()}
        for row in rows
    ]


as_lists = converted(np.ndarray.tolist)
CONTAINERS = {
    "arrays": list,
    "lists": as_lists,
    "big-endian float64": converted(lambda cell: cell.astype(">f8")),
    "a batch of one, in one row": lambda rows: converted(lambda c: c[None])(rows[:1]) + rows[1:],
    "table": lambda rows: pa.Table.from_pylist(as_lists(rows)),
    "table of batches of one": lambda rows: pa.Table.from_pylist(
        converted(lambda cell: [cell.tolist()])(rows)
    ),
}


@pytest.mark.filterwarnings("ignore:the labels begin")
@pytest.mark.parametrize("name", [WAV2VEC2, WHISPER])
@pytest.mark.parametrize("tensors", REFERENCED)
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_batch_is_the_processors(name, tensors, container):
    processor, rows = processor_of(name), rows_of(name)
    batch = DataCollatorForSpeech(processor, return_tensors=tensors)(CONTAINERS[container](rows))
    audio, labels = by_the_processor(processor, rows, tensors)
    assert list(batch)[-1] == "labels"
    assert listed(batch.pop("labels")) == labels
    assert_equal(batch, audio)


@pytest.mark.parametrize("kind", ["Wav2Vec2", "SeamlessM4T"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_to_multiple_of": 64},
        {"padding": "max_length"},
        {"max_length": 10, "truncation": True},
    ],
)
def test_waveforms_and_frames_follow_the_extractors_settings(kind, side, has_masks, options):
    extractor = getattr(transformers, f"{kind}FeatureExtractor")(padding_value=-1.5)
    rows = features_of(extractor, return_attention_mask=has_masks)
    if options.get("padding"):
        options = options | {"max_length": len(next(iter(rows[1].values()))) + 3}
    collator = DataCollatorForSpeech(extractor, return_tensors="np", **options)
    extractor.padding_side, extractor.return_attention_mask = side, True
    expected = extractor.pad(copy.deepcopy(rows), return_tensors="np", **options)
    for container in CONTAINERS.values():
        assert_equal(collator(container(rows)), expected)


@pytest.mark.filterwarnings("error")
def test_whispers_start_token_is_removed_or_warned_of():
    processor, rows = processor_of(WHISPER), rows_of(WHISPER)
    collator = DataCollatorForSpeech(processor, return_tensors="np")
    with pytest.warns(UserWarning, match="pass decoder_start_token_id=50258"):
        whole = collator(rows).labels
    collator.decoder_start_token_id = 50258
    assert collator(rows).labels.tolist() == whole[:, 1:].tolist()
    without = [row | {"labels": row["labels"][1:]} for row in rows]
    assert collator(without).labels.tolist() == whole[:, 1:].tolist()
    with pytest.raises(ValueError, match="row 1, column 'labels': no decoder_start_token_id"):
        collator([rows[0], without[1]])


def test_whispers_mask_is_the_rows_own():
    extractor = processor_of(WHISPER).feature_extractor
    rows = features_of(extractor, return_attention_mask=True)
    batch = DataCollatorForSpeech(extractor, return_tensors="np")(rows)
    assert_equal(batch, extractor.pad(rows, return_tensors="np"))


def test_class_labels_other_columns_and_integer_samples(framework):
    rows = [
        {"label": 1, "input_values": np.array([3, 4], np.int16), "path": "a", "seconds": 0.5},
        {"label": 0, "input_values": [5], "path": "b", "seconds": 2},
    ]
    collator = DataCollatorForSpeech(processor_of(WAV2VEC2), return_tensors=framework)
    batch = pickle.loads(pickle.dumps(collator))(rows)
    assert "float32" in str(batch.input_values.dtype)
    assert list(values(batch).items()) == [
        ("input_values", [[3, 4], [5, 0]]),
        ("path", ["a", "b"]),
        ("seconds", [0.5, 2]),
        ("labels", [1, 0]),
    ]


def test_labels_as_long_as_the_audio_keep_their_own_width_and_side():
    extractor = transformers.Wav2Vec2FeatureExtractor(padding_side="left")
    collator = DataCollatorForSpeech(extractor, pad_to_buckets=[4], return_tensors="np")
    batch = collator({"input_values": [[0.5, 1], [2]], "labels": [[7, 8], [9]]})
    assert batch.input_values.tolist() == [[0, 0, 0.5, 1], [0, 0, 0, 2]]
    assert batch.labels.tolist() == [[7, 8], [9, -100]]


def test_an_extractors_own_pad_is_called():
    class Negating(transformers.Wav2Vec2FeatureExtractor):
        def pad(self, *args, **kwargs):
            return {"input_values": -super().pad(*args, **kwargs)["input_values"]}

    batch = DataCollatorForSpeech(Negating(), return_tensors="np")({"input_values": [[1.0], [2.0]]})
    assert batch.input_values.tolist() == [[-1], [-2]]


@pytest.mark.parametrize(
    ("name", "options", "rows", "message"),
    [
        (WAV2VEC2, {}, [], "no rows"),
        (WAV2VEC2, {}, [{"audio": [0.5]}], "column 'input_values': missing.*Run the processor"),
        (WAV2VEC2, {}, {"input_values": [[0.5], None]}, "row 1, column 'input_values'"),
        (WAV2VEC2, {}, {"input_values": [[0.5], [1, None]]}, "row 1, column 'input_values'"),
        (WAV2VEC2, {}, {"input_values": [[0.5]], "labels": ["A"]}, "row 0, .*tokenize it first"),
        (WAV2VEC2, {}, {"input_values": [[0.5]] * 2, "labels": [[7], 8]}, "row 1, column 'labels'"),
        (WAV2VEC2, {"pad_to_buckets": [1]}, {"input_values": [[1, 2]]}, "row 0, column 'input_v"),
        (WHISPER, {"pad_to_multiple_of": 32}, {"input_features": [[[1.0]]]}, "is not time"),
        (WHISPER, {}, {"input_features": [[0.5]]}, r"shape \(bins, frames\)"),
        (WHISPER, {}, {"input_features": [[[1]], [[1, 2]]]}, "row 1, .*padding='max_length'"),
    ],
)
def test_bad_input_is_refused(name, options, rows, message):
    with pytest.raises(ValueError, match=message):
        DataCollatorForSpeech(processor_of(name), return_tensors="np", **options)(rows)


def test_a_tokenizer_is_no_processor(bert):
    with pytest.raises(ValueError, match="pass a speech processor"):
        DataCollatorForSpeech(bert, return_tensors="np")([{"input_ids": [7]}])


def tiny_ctc():
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_kernel=(16, 8),
        conv_stride=(16, 8),
    )
    return transformers.Wav2Vec2ForCTC(config)


def tiny_whisper():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes}
    config = transformers.WhisperConfig(d_model=8, decoder_start_token_id=50258, **both)
    return transformers.WhisperForConditionalGeneration(config)


@pytest.mark.parametrize(("name", "build"), [(WAV2VEC2, tiny_ctc), (WHISPER, tiny_whisper)])
def test_a_model_trains_on_a_dataset(name, build):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, losses = build().eval(), []
    start = getattr(model.config, "decoder_start_token_id", None)
    collator = DataCollatorForSpeech(processor_of(name), decoder_start_token_id=start)
    loader = fc.Loader(datasets.Dataset.from_list(rows_of(name)), collator, batch_size=3)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(10):
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
