"""Runs a model for a check or a measurement, and then puts back all that the run changed."""

from __future__ import annotations

import random
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fastcollate.base import private_api
from fastcollate.model.foreign_code import HOOKS, dropout_rates, is_foreign
from fastcollate.model.intercept import restore_attributes

_IS_CHECKPOINTED, _CHECKPOINT = "gradient_checkpointing", private_api.CHECKPOINT_FUNCTION.name
# The dicts in a module that a forward pass may change. FSDP owns `_parameters`.
_CONTAINERS = ("_modules", "_buffers", *HOOKS)
# Buffers of these types are masks or quantized weights: large, and never written.
_CONSTANT = (torch.bool, torch.int8, torch.uint8, torch.int32)
_LIBRARIES = ("torch.", "transformers.", "peft.")
# Without the lock, a second thread would save the first one's changes as the state to restore.
_lock = threading.RLock()


@contextmanager
def dry_run(
    all_models: Sequence[Module],
    *,
    keeps_dropout: bool = False,
    keeps_hooks: bool = False,
    adds_checkpoints: bool = False,
) -> Iterator[None]:
    """Lets the block run the models, and restores their buffers, modules, settings and RNG state.

    By default, dropout and users' hooks are off in the block. Evaluation mode would also turn
    dropout off, but it would hide what couples the rows in training, such as batch norm, and it
    would turn off gradient checkpointing.
    """
    modules = list(dict.fromkeys(module for model in all_models for module in model.modules()))
    configs = [module.config for module in modules if hasattr(type(module), "config_class")]
    owners = list({id(owner): owner for owner in modules + configs}.values())
    with _lock, _restoring(modules, owners):
        for module in modules:
            _use_plain_checkpoints(module, adds_checkpoints)
            for hooks in () if keeps_hooks else (vars(module)[name] for name in HOOKS):
                for key in [key for key, hook in hooks.items() if is_foreign(hook)]:
                    del hooks[key]
        if not keeps_dropout and any(module.training for module in modules):
            for owner in owners:
                vars(owner).update(dict.fromkeys(dropout_rates(owner), 0.0))
        with keeping_generators(next(all_models[0].parameters()).device):
            yield


@contextmanager
def without_effects(
    model: Module, *, evaluates: bool = False, is_compiled: bool = False
) -> Iterator[None]:
    """A dry run with no gradients, for a check. `evaluates` sets eval mode and keeps the hooks."""
    with ExitStack() as scope:
        scope.enter_context(dry_run([model], keeps_dropout=evaluates, keeps_hooks=evaluates))
        scope.enter_context(torch.no_grad())
        # Autocast caches the weights that it casts here, and the real call would get no gradient.
        scope.callback(torch.clear_autocast_cache)
        if is_compiled:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        # `eval()` is not called, since an override may change weights, as some LoRA layers' does.
        for module in model.modules() if evaluates else ():
            module.training = False
        yield


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restores the global RNG state of Python, NumPy, the CPU and this device afterwards."""
    pythons, numpys = random.getstate(), np.random.get_state()
    devices, kind = ([], "cuda") if device.type in ("cpu", "meta") else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def _restoring(modules: list[Module], owners: list[object]) -> Iterator[None]:
    attributes = [(owner, dict(vars(owner))) for owner in owners]
    containers = [vars(module)[name] for module in modules for name in _CONTAINERS]
    contents = [(one, dict(one)) for one in containers]
    buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
    # A user's module may keep a metric in a list or a tensor, and add to it in place.
    own = (one for one in modules if not type(one).__module__.startswith(_LIBRARIES))
    held = [value for one in own for name, value in vars(one).items() if name != "_parameters"]
    buffers += [value for value in held if type(value) is torch.Tensor and not value.requires_grad]
    contents += [
        (value, dict(value)) for value in held if type(value) in (dict, defaultdict, Counter)
    ]
    lists = [(value, list(value)) for value in held if type(value) is list]
    buffers = [one for one in buffers if not one.is_meta]
    copies = [(one, one.detach().clone()) for one in buffers if one.dtype not in _CONSTANT]
    try:
        yield
    finally:
        for owner, saved in attributes:
            restore_attributes(owner, saved)
        for one, saved in contents:
            _restore(one, saved)
        for items, before in lists:
            items[:] = before
        with torch.no_grad():
            for buffer, copy in copies:
                if not torch.equal(buffer, copy):
                    buffer.copy_(copy)


def _use_plain_checkpoints(module: Module, adds_checkpoints: bool) -> None:
    """Makes the module's gradient checkpointing non-reentrant, and turns it on if asked to.

    A reentrant checkpoint warns if there is no gradient, and needs one for its inputs.
    """
    if adds_checkpoints and hasattr(module, _IS_CHECKPOINTED):
        vars(module)[_IS_CHECKPOINTED] = True
    if vars(module).get(_IS_CHECKPOINTED):
        vars(module)[_CHECKPOINT] = partial(checkpoint, use_reentrant=False)


def _restore(changed: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Restores a dict in place, without clearing it: another thread may be using the model."""
    for key in changed.keys() - saved.keys():
        del changed[key]
    changed.update(saved)
    if hasattr(changed, "move_to_end"):  # Hooks run in their dict's order.
        for key in saved:
            changed.move_to_end(key)


def needs_one_part(model: Module) -> bool:
    """Whether each layer may run only once in a forward pass: under DDP with reentrant checkpoints.

    DDP can't take a weight's gradient from several reentrant checkpoints in one pass.
    """
    for module in model.modules() if isinstance(model, DistributedDataParallel) else ():
        if vars(module).get(_IS_CHECKPOINTED) and _CHECKPOINT in vars(module):
            options = getattr(vars(module)[_CHECKPOINT], "keywords", {})
            return bool(options.get("use_reentrant", True))
    return False
