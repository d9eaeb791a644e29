"""Follows a trainer through its epochs, and into and out of its checkpoints."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from fastcollate.loader.position import Position
from fastcollate.loader.settings import taken
from fastcollate.trainer.collating import Training
from fastcollate.trainer.entry import Entry, Place
from fastcollate.trainer.resuming import PlannedBatches
from fastcollate.trainer.streams import PlannedStream


class TrainingLoader(NamedTuple):
    loader: DataLoader
    collate: Training
    # The rest is `None` if the trainer's own sampler makes the batches.
    planned: PlannedBatches | PlannedStream | None = None
    # What decides the batches.
    batching: dict[str, Any] | None = None
    # The rows of an average batch. A pair of answers counts as two.
    mean_rows: float | None = None


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """The trainer tells callbacks neither the epoch nor the batch, so this counts as it does."""

    # The loader that was made last, and the one being trained on. They differ if a user asks the
    # trainer for another loader during training.
    latest: TrainingLoader
    _current: TrainingLoader
    # The checkpoint that the run resumes from, and the place that `schedule` found in it.
    checkpoint: str | None = None
    _resumed: Place | None = None

    @property
    def current(self) -> TrainingLoader | None:
        return getattr(self, "_current", None)

    def schedule(self, args: TrainingArguments, per_epoch: int) -> tuple[int, int, int] | None:
        """As `PlannedBatches.schedule`, which it first takes to the checkpoint's place."""
        planned, batching = self.latest.planned, self.latest.batching
        if not isinstance(planned, PlannedBatches) or batching is None:
            return None
        path = self.checkpoint and os.path.join(self.checkpoint, TRAINER_STATE_NAME)
        state = TrainerState.load_from_json(path) if path and os.path.isfile(path) else None
        if state is None or state.global_step == 0:
            return planned.schedule(args, Place(Position(0), 0), 0, per_epoch)
        if args.ignore_data_skip:
            return None
        self._resumed = PlannedBatches.resume(planned, Entry.of(state), batching, state.global_step)
        return planned.schedule(args, self._resumed, state.global_step, per_epoch)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        current = self._current = self.latest
        loader, accumulated = kwargs["train_dataloader"], args.gradient_accumulation_steps
        steps = max(-(-len(loader) // accumulated), 1) if has_length(loader) else state.max_steps
        epoch, done = divmod(state.global_step, steps)
        # To resume a stream, the trainer collates the epoch's earlier batches again.
        self._is_stream = isinstance(getattr(current.loader, "dataset", None), IterableDataset)
        done = 0 if args.ignore_data_skip or self._is_stream else done
        place = Place(Position(epoch, step=done * accumulated), done)
        resumed, self._resumed, self._restored = self._resumed, None, None
        self._position, self._updates = resumed or place
        if not state.global_step:
            return
        entry = Entry.of(state)
        if hasattr(current.collate.collator, "load_state_dict"):
            self._restored = entry.collator
        if args.ignore_data_skip or resumed:
            return
        if isinstance(current.planned, PlannedStream) and current.batching is not None:
            batches = current.collate.replayed = state.global_step * accumulated
            self._position.earlier = current.planned.resume(entry, current.batching, batches)
            self._position.undercounted_steps = entry.undercounted_steps(batches)
        else:
            entry.check_same(current.batching)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        current, position = self._current, self._position
        # The trainer's own call may not reach the sampler of a loader that skips batches.
        if hasattr(current.loader, "set_epoch"):
            current.loader.set_epoch(position.epoch)
        current.collate.begin(position.epoch, position.step, self._restored)
        self._restored = None
        self._write(state, current.collate.state_after(position.step))

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._position.step += 1

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._position.step += 1
        self._updates += 1
        collator_state = self._current.collate.state_after(self._position.step)
        if not self._is_stream:
            self._write(state, collator_state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._position, self._updates = Position(self._position.epoch + 1), 0

    def _write(self, state: TrainerState, collator_state: object) -> None:
        batching, position = self._current.batching, self._position
        if self._is_stream:  # Its place follows from `global_step`, after the earlier stints.
            position = position.resumed_at(taken(position.earlier)[0])
        place = None if batching is None else Place(position, self._updates)
        Entry(batching, collator_state, place).write(state)
