"""Turns a remedy into advice for the collator that the user has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields

from torch.nn import Module

from fastcollate.base.protocols import CollateFn
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.packed import Packed
from fastcollate.model import properties
from fastcollate.model.leaks.probe import Probe
from fastcollate.model.leaks.remedies import Remedy

_HOPELESS = (
    "No positions, offsets, mask or cache setting that was tried made the packed documents match. "
    "Pad this model's rows instead of packing them."
)
_OTHER_MASK = (
    "This model needs a block mask in a form that no collator gives. Train it through "
    "fastcollate.attach(trainer, pack=...), which makes that form, or pad its rows."
)
_LOST_LENGTHS = (
    "The trainer drops 'seq_lengths' before the collator sees it: "
    "pack with pack_dataset(..., position_ids=True)."
)
ROUTER_COUNTS_FILLER = (
    "The router's balancing loss counts every position of a packed line, so the padding that fills "
    "the line changes its gradient. Leave capacity and pad_to_multiple_of out of the collator, or "
    "pad the rows instead of packing them."
)
_NEEDS = {
    "return_position_ids": "position_ids that restart with each document",
    "position_ids_start": "positions that count from {}",
    "return_flash_attn_kwargs": "flash attention's offsets",
    "return_seq_idx": "seq_idx",
    "block_mask": "a {} block mask",
    "mask_dtype": "its mask in {}",
}
_DEFAULTS = vars(Packed())


def sentences(remedy: Remedy | None, model: Module, collator: CollateFn, probe: Probe) -> list[str]:
    if remedy is None:
        return [_HOPELESS]
    if remedy.reshape_mask:
        return [_OTHER_MASK]
    advice, layout = [], dict(remedy.layout)
    if probe.sample.lost_lengths and "return_position_ids" in layout:
        advice.append(_LOST_LENGTHS)
        if spec_of(collator).layout == "packed":
            layout = {name: layout[name] for name in layout if name != "return_position_ids"}
    if layout.get("block_mask", True) is None:
        advice.append("Leave this attention_mask out of the batch: it overrides the model's own.")
    spec = [
        need.format(layout[name])
        for name, need in _NEEDS.items()
        if layout.get(name) not in (None, 0, "float32")
    ]
    # A remedy may also take an option back to its default.
    if spec or (probe.has_positions(None) and layout.keys() - {"block_mask"}):
        need = " and ".join(spec) or "the default positions and mask_dtype"
        advice.append(f"This model needs {need}: {_how(layout, collator, probe)}.")
    if "use_cache" in remedy.settings:
        advice.append(
            f"Set {properties.text_config_name(model)}.use_cache = False: with a cache, the model "
            "ignores the boundaries."
        )
    return advice


def fills_lines(collator: CollateFn) -> bool:
    """Whether a collator that joins rows pads the lines, to a capacity or to a multiple."""
    spec = spec_of(collator)
    capacity, multiple = spec.width.fixed, spec.width.multiple
    return spec.layout == "packed" and (capacity is not None or multiple > 1)


def _how(changes: Mapping[str, object], collator: CollateFn, probe: Probe) -> str:
    if hasattr(collator, "layout"):
        options = _arguments(vars(collator.layout or Packed()) | dict(changes))
        return f"give the collator layout=fastcollate.Packed({options})"
    if isinstance(collator, DataCollatorWithFlattening):
        own = {field.name: getattr(collator, field.name) for field in fields(collator)}
        options = _arguments(own | dict(changes), vars(DataCollatorWithFlattening()))
        return f"collate with fastcollate.DataCollatorWithFlattening({options})"
    options = _arguments(probe.layout() | dict(changes))
    # Flattening copies the ids as labels, and a bidirectional model would see the answers.
    if probe.sample.is_masked or not probe.is_causal():
        return (
            "collate with fastcollate's collator for your objective, such as "
            f"DataCollatorForLanguageModeling(tokenizer, layout=fastcollate.Packed({options}))"
        )
    return f"collate with fastcollate.DataCollatorWithFlattening({options})"


def _arguments(options: Mapping[str, object], defaults: Mapping[str, object] = _DEFAULTS) -> str:
    """The options that differ from their defaults, written as keyword arguments."""
    defaults = {**defaults, "mask_dtype": "float32"}
    given = {name: value for name, value in options.items() if value not in (None, defaults[name])}
    if "block_mask" not in given:
        given.pop("mask_dtype", None)
    return ", ".join(f"{name}={value!r}" for name, value in given.items())
