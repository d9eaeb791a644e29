"""Follows a trainer through its epochs, and into and out of its checkpoints."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from fastcollate.states import check_version, differences
from fastcollate.trainer.collating import Training

VERSION = 1
# Our entry among the `stateful_callbacks` of trainer_state.json. As an `ExportableState`, the
# callback would be restored only on request, and then as a new object with no loader.
_KEY = "fastcollate"


class Run(NamedTuple):
    loader: Any
    collate: Training
    # What decides the batches, or `None` if the trainer's own sampler does.
    batching: dict[str, Any] | None
    # The rows of an average batch, likewise.
    mean_rows: float | None


class Progress(TrainerCallback):  # type: ignore[misc]
    """The trainer tells callbacks neither the epoch nor the batch, so this counts as it does."""

    # That of the latest training loader. One that is made during training disturbs nothing.
    next_run: Run
    _run: Run

    @property
    def run(self) -> Run | None:
        return getattr(self, "_run", None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run = self.next_run
        loader, accumulated = kwargs["train_dataloader"], args.gradient_accumulation_steps
        steps = max(-(-len(loader) // accumulated), 1) if has_length(loader) else state.max_steps
        self._epoch, done = divmod(state.global_step, steps)
        # To resume a stream, the trainer collates the epoch's earlier batches again.
        self._is_stream = isinstance(getattr(self._run.loader, "dataset", None), IterableDataset)
        self._batch = 0 if args.ignore_data_skip or self._is_stream else done * accumulated
        self._restored = None
        if state.global_step:
            batching, self._restored = _read(state.stateful_callbacks.get(_KEY))
            if not args.ignore_data_skip:
                _check_same(batching, self._run.batching)
            if not hasattr(self._run.collate.collator, "load_state_dict"):
                self._restored = None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer's own call may not reach the sampler of a loader that skips batches.
        if hasattr(self._run.loader, "set_epoch"):
            self._run.loader.set_epoch(self._epoch)
        self._run.collate.begin(self._epoch, self._batch, self._restored)
        self._restored = None
        self._write(state, self._run.collate.state_after(self._batch))

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch += 1
        collator = self._run.collate.state_after(self._batch)
        if not self._is_stream:
            self._write(state, collator)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch, self._batch = self._epoch + 1, 0

    def _write(self, state: Any, collator: Any) -> None:
        try:
            json.dumps(collator)
        except TypeError as error:
            raise ValueError(
                f"the collator's state_dict() goes into trainer_state.json, but {error}; "
                "return only lists, dicts, strings and numbers"
            ) from error
        saved = {"version": VERSION, "batching": self._run.batching, "collator": collator}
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
