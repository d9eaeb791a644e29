"""torch's tensors, of any layout and kind, against the lists of their values."""

import numpy as np
import torch

import fastcollate as fc
from robustness.collators import NAMES, as_lists, make, row_for

_INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
_FLOATS = ["float32", "float64", "float16"]
_COLLATORS = {name: make(name) for name in NAMES}


class Subclass(torch.Tensor):
    pass


def _within_storage(choices, values):
    """A view with any offset, order of axes and steps, of a storage that may end where it does."""
    strides, size = [0] * values.ndim, 1
    for axis in choices.pick(reversed, reversed, iter)(range(values.ndim)):
        size *= choices.pick(1, 1, 1, 2, 3)
        # The stride of an axis of size 1 means nothing.
        strides[axis] = choices.pick(size, 0, 77) if values.shape[axis] == 1 else size
        size *= values.shape[axis]
    offset = choices.pick(0, 1, 5)
    end = offset + 1 + sum(s * (dim - 1) for s, dim in zip(strides, values.shape, strict=True))
    memory = np.full(max(0, end) + choices.pick(0, 9), 99, values.dtype)
    view = torch.tensor(memory).as_strided(values.shape, strides, offset)
    view.numpy()[...] = values
    return view


def _misaligned(values):
    memory = bytearray(b"x" + values.tobytes())
    return torch.from_numpy(np.frombuffer(memory, values.dtype, offset=1).reshape(values.shape))


def tensor_of(choices, values):
    """A tensor with these values, whether or not its memory has them."""
    is_signed = values.dtype.kind != "u"
    match choices.up_to(15):
        case 1 | 2 | 3:
            return _within_storage(choices, values)
        case 4 if values.size:
            return _misaligned(values)
        case 5 if is_signed:
            return torch._neg_view(_within_storage(choices, np.asarray(-values)))
        case 6 if values.size and not values.any():
            zeros = torch._efficientzerotensor(values.size + 2, dtype=torch.tensor(values).dtype)
            return zeros[2:].view(values.shape)
        case 7 if values.size and (values == values.flat[0]).all():
            return torch.tensor(np.array(values.flat[0])).expand(values.shape)
        case 8:
            return torch._lazy_clone(torch.tensor(values))
        case 9:
            with torch.inference_mode():
                return _within_storage(choices, values)
        case 10:
            return _within_storage(choices, values).as_subclass(Subclass)
        case 11:
            return torch.nn.Parameter(torch.tensor(values), values.dtype.kind == "f")
        case 12 if is_signed and values.ndim:
            return torch.tensor(values).to_sparse()
        case 13 if values.dtype.kind == "f":
            return _within_storage(choices, values).requires_grad_().bfloat16()
    return torch.tensor(values)


def _values(choices, shape, dtypes):
    """They are small enough for every dtype."""
    first, step = choices.pick((7, 1), (0, 0), (7, 0), (3, 5))
    values = (first + step * np.arange(np.prod(shape, dtype=int))) % 97
    return values.reshape(shape).astype(choices.pick(*dtypes))


def _outcome(collate, rows):
    try:
        return as_lists(collate(rows))
    except ValueError:
        return ValueError


def collating(choices):
    """Whatever a collator makes of lists, it makes of tensors."""
    name, cells = choices.pick(*NAMES), []
    for _ in range(1 + choices.up_to(6)):
        cells.append(_values(choices, [choices.pick(4, 4, 1, 2, 17, 64)], _INTEGERS))
    if choices.one_in(2):
        cells = [cell.astype(np.int64) for cell in cells]
    lists = [row_for(name, cell.tolist()) for cell in cells]
    tensors = [row_for(name, tensor_of(choices, cell)) for cell in cells]
    collate = _COLLATORS[name]
    assert _outcome(collate, tensors) == _outcome(collate, lists), (name, cells)


def stacking(choices):
    shape = [choices.pick(3, 1, 2, 0, 5) for _ in range(choices.up_to(3))]
    dtype = choices.pick(*_INTEGERS, *_FLOATS)
    cells = [_values(choices, shape, [dtype]) for _ in range(1 + choices.up_to(6))]
    tensors = [tensor_of(choices, cell) for cell in cells]
    # torch stacks what NumPy can't view, and has its own rules for sparse tensors.
    framework = "np" if any(cell.is_sparse for cell in tensors) else choices.pick("np", "pt")
    found = fc.default_data_collator([{"x": cell} for cell in tensors], framework)["x"]
    assert found.tolist() == np.stack(cells).tolist(), cells


def _unreadable(choices, values):
    tensor = _within_storage(choices, values)
    match choices.up_to(4):
        case 1:
            return torch._to_functional_tensor(torch.tensor([7, *values]))[choices.up_to(1) :]
        case 2:
            return tensor.to("meta")
        case 3:
            return torch.nested.nested_tensor([torch.tensor(values)])
        case 4:
            tensor = choices.pick(torch._neg_view, lambda t: t.as_subclass(Subclass))(tensor)
    # NumPy has seen the first storage, which can therefore no longer be resized.
    last = tensor.storage_offset() + (len(values) - 1) * tensor.stride(0)
    storage = tensor.untyped_storage().clone()
    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    storage.resize_(choices.pick(0, (last + 1) * values.itemsize - 1, last * values.itemsize // 2))
    return tensor


def refusing(choices):
    """A tensor with no values to read is refused, in any row."""
    name, values = choices.pick(*NAMES), _values(choices, [4], ["int64", "int32", "int16"])
    cells = [tensor_of(choices, values) for _ in range(choices.up_to(5))]
    row = choices.up_to(len(cells))
    cells.insert(row, _unreadable(choices, values))
    try:
        _COLLATORS[name]([row_for(name, cell) for cell in cells])
    except fc.RowError as error:
        found = error.row
    else:
        found = None
    assert found == row, name


CHECKS = (collating, stacking, refusing)


def check(choices):
    choices.pick(*CHECKS)(choices)
