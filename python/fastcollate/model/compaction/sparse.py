"""Gives a language model's head only the positions that have a label."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from fastcollate.model.compaction.calls import IGNORED, ModelCall, is_token_column
from fastcollate.model.compaction.compact_options import NoWaste, Unsupported
from fastcollate.model.structure import parameters_of
from fastcollate.model.tensors import to_device

# With more of the positions labelled, selecting them costs about what it saves.
_MOST_LABELLED = 0.95


def require_support(call: ModelCall) -> None:
    """Raises `Unsupported` for what rules out "sparse", whatever the labels are."""
    arguments = call.arguments
    if not call.info.has_lm_head:
        raise Unsupported("the model has no language modelling head")
    if not is_token_column(arguments.get("labels")):
        raise Unsupported("the model is not given the labels, so its caller reads the logits")
    kept = arguments.get("logits_to_keep", 0)
    if arguments.get("shift_labels") is not None or isinstance(kept, Tensor) or kept:
        raise Unsupported("the batch selects its logits itself")
    for name, value in arguments.items():
        if getattr(value, "ndim", 0) > 2 and name not in parameters_of(call.model):
            raise Unsupported(f"the head may read {name} beside the labels")
    if arguments.get("return_dict", call.model.config.return_dict) is False:
        raise Unsupported("the model is asked for a tuple")


def require_waste(call: ModelCall, is_forced: bool) -> None:
    is_labelled = call.host[call.arguments["labels"]] != IGNORED
    if not is_labelled[:, 1:].any() or is_labelled.mean() > (1 if is_forced else _MOST_LABELLED):
        raise NoWaste


class Selection:
    """Gives the head a single sequence, made of the labelled positions of all rows."""

    def __init__(self, call: ModelCall, shift: int) -> None:
        """The loss compares the output in each column with the label `shift` columns later."""
        labels = call.arguments["labels"]
        values = call.host[labels]
        rows, columns = (values[:, shift:] != IGNORED).nonzero()
        self._shape, self._shift = labels.shape, shift
        self._places = to_device(rows * values.shape[1] + columns, labels.device)
        self.share = len(rows) / values.size
        # A causal model shifts the labels itself, so it gets one more label at the start and one
        # more hidden state at the end. It ignores both.
        selected = np.concatenate([[IGNORED] * shift, values[rows, columns + shift]])
        selected = to_device(selected[None].astype(np.int64), labels.device).to(labels.dtype)
        self.arguments = call.arguments | {"labels": selected}
        names = ("decoder_input_ids", "decoder_inputs_embeds")
        if call.info.is_encoder_decoder and all(call.arguments.get(x) is None for x in names):
            if not hasattr(call.model, "prepare_decoder_input_ids_from_labels"):
                raise Unsupported("the model makes its decoder's inputs from all the labels")
            self.arguments[names[0]] = call.model.prepare_decoder_input_ids_from_labels(labels)

    def select(self, output: Any) -> Any:
        """Keeps only the hidden states that predict a label, in the output that feeds the head."""
        states = output["last_hidden_state"]
        if states.shape[:2] != self._shape:
            raise ValueError(
                f"the labels have the shape {tuple(self._shape)}, but the model's tokens "
                f"{tuple(states.shape[:2])}; give each token one label"
            )
        selected = states.flatten(0, 1).index_select(0, self._places.to(states.device))
        output["last_hidden_state"] = functional.pad(selected, (0, 0, 0, self._shift))[None]
        return output

    def restore(self, output: Any) -> Any:
        """The model's output without logits, and with trl's per-token values back in their rows."""
        fields = {name: value for name, value in output.items() if name != "logits"}
        for name, value in fields.items():
            if isinstance(value, Tensor) and value.shape == (1, len(self._places)):
                places = self._places.to(value.device)
                whole = value.new_zeros(self._shape.numel()).index_copy(0, places, value[0])
                fields[name] = whole.view(self._shape)[:, : self._shape[1] - self._shift]
        return type(output)(**fields)
