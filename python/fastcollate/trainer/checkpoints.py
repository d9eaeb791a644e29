"""Tracks a trainer's place in the data, saves it in checkpoints, and restores it on resuming."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from fastcollate.data.loader.position import Position
from fastcollate.data.loader.settings import count_steps
from fastcollate.trainer.checkpoint_entry import Entry, Place
from fastcollate.trainer.collating import Training
from fastcollate.trainer.resuming import PlannedBatches, PlannedStream, Schedule


class TrainingLoader(NamedTuple):
    loader: DataLoader
    collate: Training
    # The rest is `None` if the trainer's own sampler makes the batches.
    planned: PlannedBatches | PlannedStream | None = None
    # The settings that determine the batches. A checkpoint records them.
    batching: dict[str, Any] | None = None
    # The rows of an average batch. A pair of answers counts as two.
    mean_rows: float | None = None


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """Counts epochs and batches as the trainer does, since the trainer tells callbacks neither."""

    # The loader that was made last, and the one being trained on. They differ if a user asks the
    # trainer for another loader during training.
    latest: TrainingLoader
    _current: TrainingLoader
    # The checkpoint that the run resumes from, and the place that `schedule` found in it.
    checkpoint: str | None = None
    _resumed: Place | None = None
    # The `global_step` that the place would have if all epochs were of one length.
    _nominal_step: int | None = None

    @property
    def current(self) -> TrainingLoader | None:
        return getattr(self, "_current", None)

    def schedule(self, args: TrainingArguments, per_epoch: int) -> Schedule | None:
        """Moves a budget's sampler to the checkpoint's place, and returns the run's length.

        Returns `None` if the trainer's estimate of that length stands.
        """
        planned, batching = self.latest.planned, self.latest.batching
        self._nominal_step = None
        if not isinstance(planned, PlannedBatches) or batching is None:
            return None
        path = self.checkpoint and os.path.join(self.checkpoint, TRAINER_STATE_NAME)
        state = TrainerState.load_from_json(path) if path and os.path.isfile(path) else None
        if state is None or state.global_step == 0:
            return planned.schedule(args, Place(Position(0), 0), 0, per_epoch)
        if args.ignore_data_skip:
            return None
        place = self._resumed = PlannedBatches.resume(
            planned, Entry.of(state), batching, state.global_step
        )
        if schedule := planned.schedule(args, place, state.global_step, per_epoch):
            self._nominal_step = place.position.epoch * schedule.steps_per_epoch + place.updates
        return schedule

    def lead_to_place(self, state: TrainerState) -> None:
        """Makes the trainer's `divmod(global_step, steps_per_epoch)` give the place to resume at.

        transformers 4 has no hook for that place. So the state holds a nominal step during the
        division, and gets the true one back in the call that follows it.
        """
        nominal, self._nominal_step = self._nominal_step, None
        if nominal is None:
            return
        true_step, state.global_step = state.global_step, nominal

        def restore(*args: Any, **kwargs: Any) -> None:
            state.global_step = true_step
            del state.init_training_references
            state.init_training_references(*args, **kwargs)

        state.init_training_references = restore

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
            replayed = current.planned.resume(entry, current.batching, batches)
            self._position.earlier, self._position.old_plan = replayed.earlier, replayed.old_plan
        else:
            entry.check_same(current.batching)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        current, position = self._current, self._position
        # The trainer's call of `set_epoch` may not reach the sampler of a loader that skips
        # batches.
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
        if self._is_stream:  # A stream's place follows from `global_step`.
            position = position.resumed_at(count_steps(position.earlier))
        place = None if batching is None else Place(position, self._updates)
        Entry(batching, collator_state, place).write(state)
