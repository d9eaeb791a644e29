"""Gives a language model's head only the positions that have a label."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module, functional

from fastcollate.compaction.anatomy import Anatomy
from fastcollate.compaction.ways import Choice, Unsuited
from fastcollate.protocols import Column, Columns

IGNORED = -100
# With more of the positions labelled, selecting them costs about what it saves.
MOST_LABELLED = 0.95


def labelled_outputs(labels: object, anatomy: Anatomy) -> Tensor | None:
    """Which positions' outputs the labels are compared with, if there is one for each token."""
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return None
    if anatomy.shifts_labels:
        return functional.pad(labels[:, 1:] != IGNORED, (0, 1))
    return labels != IGNORED


class Selection:
    """The head gets one line: the labelled positions of all rows. Raises `Unsuited` if it can't."""

    def __init__(self, model: Module, anatomy: Anatomy, arguments: Columns, choice: Choice) -> None:
        labels: Tensor = arguments.get("labels")
        labelled = labelled_outputs(labels, anatomy)
        if labelled is None:
            raise Unsuited("the model is not given the labels, so its caller reads the logits")
        kept = arguments.get("logits_to_keep", 0)
        if arguments.get("shift_labels") is not None or torch.is_tensor(kept) or kept:
            raise Unsuited("the batch selects its logits itself")
        self._shape, self._shifts = labelled.shape, anatomy.shifts_labels
        self._places = labelled.flatten().nonzero()[:, 0]
        self.share = len(self._places) / max(labelled.numel(), 1)
        if not 0 < self.share <= (1 if choice.is_forced else MOST_LABELLED):
            raise Unsuited("nearly all positions have a label, or none has")

        selected = labels.flatten()[self._places + self._shifts]
        # A causal model shifts the labels itself, so it needs one more of each, which it ignores.
        selected = functional.pad(selected, (int(self._shifts), 0), value=IGNORED)
        self.arguments = arguments | {"labels": selected[None]}
        names = ("decoder_input_ids", "decoder_inputs_embeds")
        if anatomy.is_encoder_decoder and all(arguments.get(name) is None for name in names):
            if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
                raise Unsuited("the model makes its decoder's inputs from all the labels")
            self.arguments[names[0]] = model.prepare_decoder_input_ids_from_labels(labels)

    def select(self, output: Column) -> Column:
        """From the output of the stack that feeds the head."""
        states = output["last_hidden_state"]
        if states.shape[:2] != self._shape:
            raise TypeError("the model's labels and its hidden states differ in shape")
        selected = states.flatten(0, 1).index_select(0, self._places.to(states.device))
        selected = functional.pad(selected, (0, 0, 0, int(self._shifts)))
        return type(output)(**{**output, "last_hidden_state": selected[None]})

    def restore(self, output: Column) -> Column:
        """The model's output without logits. trl's values for each token go back in place."""
        if not isinstance(output, Mapping):
            raise TypeError("the model returns a tuple, not a ModelOutput")
        fields = {name: value for name, value in output.items() if name != "logits"}
        for name, value in fields.items():
            if torch.is_tensor(value) and value.shape == (1, len(self._places)):
                places = self._places.to(value.device)
                whole = value.new_zeros(self._shape.numel()).index_copy(0, places, value[0])
                fields[name] = whole.view(self._shape)[:, : self._shape[1] - self._shifts]
        return type(output)(**fields)
