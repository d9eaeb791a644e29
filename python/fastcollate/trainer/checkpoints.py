"""Follows a trainer through its epochs, and into and out of its checkpoints."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from fastcollate.states import check_version, differences
from fastcollate.trainer.collating import Training

VERSION = 1
# Our entry among the `stateful_callbacks` of trainer_state.json. As an `ExportableState`, the
# callback would be restored only on request, and then as a new object with no loader.
_KEY = "fastcollate"


class TrainingLoader(NamedTuple):
    loader: DataLoader
    collate: Training
    # What decides the batches, or `None` if the trainer's own sampler does.
    batching: dict[str, Any] | None
    # The rows of an average batch, likewise. A pair of answers counts as two.
    mean_rows: float | None


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """The trainer tells callbacks neither the epoch nor the batch, so this counts as it does."""

    # The loader that was made last, and the one being trained on. They differ if a user asks the
    # trainer for another loader during training.
    latest: TrainingLoader
    _current: TrainingLoader

    @property
    def current(self) -> TrainingLoader | None:
        return getattr(self, "_current", None)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._current = self.latest
        loader, accumulated = kwargs["train_dataloader"], args.gradient_accumulation_steps
        steps = max(-(-len(loader) // accumulated), 1) if has_length(loader) else state.max_steps
        self._epoch, done = divmod(state.global_step, steps)
        # To resume a stream, the trainer collates the epoch's earlier batches again.
        self._is_stream = isinstance(
            getattr(self._current.loader, "dataset", None), IterableDataset
        )
        self._batch = 0 if args.ignore_data_skip or self._is_stream else done * accumulated
        self._restored = None
        if state.global_step:
            batching, self._restored = _read(state.stateful_callbacks.get(_KEY))
            if not args.ignore_data_skip:
                _check_same(batching, self._current.batching)
            if not hasattr(self._current.collate.collator, "load_state_dict"):
                self._restored = None

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The trainer's own call may not reach the sampler of a loader that skips batches.
        if hasattr(self._current.loader, "set_epoch"):
            self._current.loader.set_epoch(self._epoch)
        self._current.collate.begin(self._epoch, self._batch, self._restored)
        self._restored = None
        self._write(state, self._current.collate.state_after(self._batch))

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._batch += 1

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._batch += 1
        collator_state = self._current.collate.state_after(self._batch)
        if not self._is_stream:
            self._write(state, collator_state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._epoch, self._batch = self._epoch + 1, 0

    def _write(self, state: TrainerState, collator_state: object) -> None:
        try:
            json.dumps(collator_state)
        except TypeError as error:
            raise ValueError(
                f"the collator's state_dict() goes into trainer_state.json, but {error}; "
                "return only lists, dicts, strings and numbers"
            ) from error
        saved = {"version": VERSION, "batching": self._current.batching, "collator": collator_state}
        state.stateful_callbacks[_KEY] = saved


def _read(saved: Any) -> tuple[Mapping[str, Any] | None, Any]:
    if saved is None:  # The run was not attached.
        return None, None
    check_version(saved, f"the checkpoint's {_KEY!r} state", VERSION)
    if "collator" not in saved or not isinstance(saved.get("batching", 0), Mapping | None):
        raise ValueError(f"the checkpoint's {_KEY!r} state is damaged; use an earlier checkpoint")
    return saved["batching"], saved["collator"]


def _check_same(saved: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> None:
    """The trainer skips a number of batches, which for other batches would be other rows."""
    if saved == now:
        return
    saved, now = saved or {}, now or {}
    names = ("max_tokens", "pack") if not (saved and now) else now.keys() - {"sample", "order"}
    if changed := differences(sorted(names), saved, now):
        cause = ", but this run has ".join(changed)
    else:
        cause = "other rows, or a collator that pads otherwise"
    raise ValueError(
        f"the checkpoint is for {cause}, so resuming would repeat some rows and miss others; "
        "make them the same, or set ignore_data_skip=True to start the epoch again"
    )
