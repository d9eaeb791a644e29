"""Tensors are read in place, but only where their memory holds their values."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import fastcollate as fc
from reference import shared, values

torch = pytest.importorskip("torch")

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]


@pytest.fixture(params=["default", "padding", "seq2seq", "flattening"])
def collate(request):
    """Collates `cell` in this row, beside a plain tensor of three ids, and gives its ids."""
    collator = {
        "default": fc.default_data_collator,
        "padding": fc.DataCollatorWithPadding(shared("bert")),
        "seq2seq": fc.DataCollatorForSeq2Seq(shared("bert")),
        "flattening": fc.DataCollatorWithFlattening(),
    }[request.param]

    def ids(cell, row):
        rows = [{"input_ids": torch.full((3,), 7)}]
        rows.insert(row, {"input_ids": cell})
        return collator(rows)["input_ids"].reshape(2, 3)[row].tolist()

    return ids


def freed(tensor, keep=0):
    part = tensor[2:5]
    tensor.untyped_storage().resize_(keep)
    return part


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch._neg_view(torch.tensor([1, 2, 3])), [-1, -2, -3]),
        (lambda: torch.tensor([1j, 2j, 3j]).conj().imag, [-1, -2, -3]),
        (lambda: torch._neg_view(torch.tensor([1.0, 2, 3])), [-1, -2, -3]),
        (lambda: torch._efficientzerotensor(5, dtype=torch.int64)[2:], [0, 0, 0]),
        (lambda: torch._lazy_clone(torch.arange(3)), [0, 1, 2]),
        (lambda: torch.tensor([1.0, 2, 3], requires_grad=True), [1, 2, 3]),
        (lambda: list(torch._neg_view(torch.tensor([1, 2, 3]))), [-1, -2, -3]),
        (lambda: freed(torch.arange(9), keep=40), [2, 3, 4]),
    ],
)
def test_a_tensor_gives_its_values_and_not_its_memory(collate, make, expected, row, capfd):
    assert collate(make(), row) == expected
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("keep", [0, 4])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
@pytest.mark.parametrize("form", [lambda part: part, lambda part: torch.nn.Parameter(part, False)])
def test_a_tensor_whose_storage_was_freed_is_refused(collate, form, dtype, keep, row):
    whole = torch.arange(9).to(dtype)
    part = form(whole[2:5])
    clone = part.clone()
    whole.untyped_storage().resize_(keep)
    with pytest.raises(fc.RowError, match="storage was freed; clone it") as caught:
        collate(part, row)
    assert (caught.value.row, caught.value.column) == (row, "input_ids")
    assert collate(clone, row) == [2, 3, 4]


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("start", [0, 2])
def test_a_functionalized_tensor_is_refused(collate, start, row):
    with pytest.raises(
        fc.RowError, match=f"row {row}, column 'input_ids': a tensor with no memory"
    ):
        collate(torch._to_functional_tensor(torch.arange(3 + start))[start:], row)


@pytest.mark.filterwarnings("error", "ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda ids: ids.to("meta"),
        lambda ids: torch.nested.nested_tensor([ids, ids[:2]]),
        lambda ids: torch.nested.nested_tensor([ids, ids[:2]], layout=torch.jagged),
        lambda ids: torch._subclasses.FakeTensorMode().from_tensor(ids),
    ],
)
def test_a_tensor_with_no_values_to_read_is_refused_quietly(make, capfd):
    with pytest.raises(fc.RowError, match=r"row 1.*a tensor (whose values|with no memory)"):
        fc.pad([torch.arange(3), make(torch.arange(3))])
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("error")
def test_a_tensor_inside_vmap_is_refused_quietly(capfd):
    with pytest.raises(fc.RowError, match=r"row 0.*a tensor whose values torch can't give"):
        torch.vmap(lambda ids: fc.pad([ids]))(torch.ones(2, 3, dtype=torch.int64))
    assert capfd.readouterr().err == ""


FIRST_USE = """
import ctypes, torch, fastcollate as fc
from unittest.mock import Mock, patch

def reads_in_place():
    spy = Mock(wraps=torch.Tensor.numpy)
    with patch.object(torch.Tensor, "numpy", lambda tensor: spy(tensor)):
        assert fc.pad([torch.tensor([7, 8]), torch.tensor([9])]).tolist() == [[7, 8], [9, 0]]
    return not spy.called

{}
print(reads_in_place())
"""
INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
try:
    with patch.object(ctypes, "CDLL", side_effect=KeyboardInterrupt):
        reads_in_place()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "printed"),
    [
        ("with torch.inference_mode(): assert reads_in_place()", ["True"]),
        ("fc.pad([torch.arange(3).to_sparse()])", ["True"]),
        (INTERRUPTED, ["interrupted", "True"]),
        # A torch whose library lacks the functions, and one that keeps its keys somewhere else.
        ("ctypes.CDLL = Mock(return_value=ctypes.pythonapi)", ["False"]),
        ("torch._C._dispatch_keys = lambda _: Mock(raw_repr=lambda: 12345)", ["False"]),
    ],
    ids=["inference mode", "sparse", "Ctrl-C", "no functions", "other layout"],
)
def test_the_first_tensor_finds_torchs_interface_or_leaves_tensors_to_numpy(before, printed):
    command = [sys.executable, "-c", FIRST_USE.format(before)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.stderr, process.stdout.split()) == ("", printed)


def test_a_tensor_that_is_freed_during_the_call_is_refused():
    tensor, reads = torch.arange(2), []

    class Freeing:
        def __index__(self):
            reads.append(tensor.untyped_storage().resize_(0))
            return 8

    with pytest.raises(fc.RowError, match=r"row 1.*changed while it was being read"):
        fc.pad([[7, Freeing()], tensor])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 6), (2, 1, 3)])
def test_contiguous_tensors_of_any_dtype_and_shape_are_read_in_place(dtype, shape, monkeypatch):
    arrays = np.arange(3 * np.prod(shape, dtype=int)).reshape(3, *shape).astype(dtype)
    rows = [{"x": cell} for cell in torch.tensor(arrays)]
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    np.testing.assert_array_equal(fc.default_data_collator(rows, "np")["x"], arrays, strict=True)


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
@pytest.mark.parametrize(
    "make",
    [
        fc.DataCollatorForSeq2Seq,
        fc.DataCollatorForTokenClassification,
        partial(fc.DataCollatorForLanguageModeling, mlm=False, keep_labels=True),
        lambda _, **options: fc.DataCollatorWithFlattening(**options),
    ],
)
def test_every_collator_reads_tensors_in_place(bert, make, shape, monkeypatch):
    plain = [{"input_ids": [7, 8, 9], "labels": [-100, 8, 9]}, {"input_ids": [5], "labels": [5]}]
    rows = [{name: torch.tensor(c).view(shape) for name, c in row.items()} for row in plain]
    collator = make(bert, return_tensors="np")
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    assert values(collator(rows)) == values(collator(plain))


def test_word_ids_in_a_float_tensor_become_integers(bert):
    rows = [{"input_ids": [7, 8], "word_ids": torch.tensor([torch.nan, 0])}]
    word_ids = fc.DataCollatorWithPadding(bert)(rows)["word_ids"]
    assert (word_ids.dtype, word_ids.tolist()) == (torch.int64, [[-1, 0]])
