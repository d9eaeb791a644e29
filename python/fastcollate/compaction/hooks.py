"""The hooks that compact a model's calls. They are on the model only for one batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor
from torch.nn import Module

from fastcollate.compaction.anatomy import Anatomy, Stack
from fastcollate.compaction.parts import Division, describe
from fastcollate.compaction.sparse import Selection, labelled_outputs
from fastcollate.compaction.ways import LAYOUTS, Choice, Unsuited, Usage
from fastcollate.leaks import models
from fastcollate.protocols import Column, Columns

_Call = tuple[tuple[Column, ...], Columns]


@contextmanager
def compacting(
    targets: Sequence[tuple[Module, Anatomy]], choice: Choice, labels: object, usage: Usage
) -> Iterator[None]:
    """`labels` are the batch's, which a trainer keeps from the model if it has its own loss."""

    def install(module: Module, before: Callable[..., _Call], after: Callable[..., Column]) -> None:
        # Ours are the innermost, so that a user's hooks see the batch in its own shape.
        installed.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        installed.enter_context(module.register_forward_hook(after, prepend=True))

    with ExitStack() as installed:
        for model, anatomy in targets if choice.ways or choice.is_trial else ():
            hooks = _Hooks(anatomy, choice, labels, usage)
            install(model, hooks.before_model, hooks.after_model)
            for stack in anatomy.stacks:
                module = model.get_submodule(stack.name)
                install(
                    module, partial(hooks.before_stack, stack), partial(hooks.after_stack, stack)
                )
        yield


class _Hooks:
    def __init__(self, anatomy: Anatomy, choice: Choice, labels: object, usage: Usage) -> None:
        self._anatomy, self._choice, self._labels, self._usage = anatomy, choice, labels, usage
        # Of the model's call that is under way.
        self._labelled: Tensor | None = None
        self._selection: Selection | None = None
        self._is_generating = False
        # Of the stack's: the plan, and the outputs of all its parts but the last.
        self._divided: tuple[Division, list[Column]] | None = None

    def before_model(self, model: Module, args: tuple[Column, ...], kwargs: Columns) -> _Call:
        labels = kwargs.get("labels")
        self._is_generating = labels is None and kwargs.get("use_cache") is True
        self._labelled = labelled_outputs(self._labels if labels is None else labels, self._anatomy)
        self._selection = None
        if "sparse" in self._choice.ways and self._choice.is_loss_only:
            try:
                self._selection = Selection(model, self._anatomy, kwargs, self._choice)
            except Unsuited as why:
                self._usage.obstacle = str(why)
            else:
                skipped = 1 - self._selection.share
                self._usage.done["sparse"] = f"skips the logits of {skipped:.0%} of the positions"
                return args, self._selection.arguments
        return args, kwargs

    def after_model(self, _model: Module, _args: object, output: Column) -> Column:
        selection, self._selection, self._labelled = self._selection, None, None
        return output if selection is None else selection.restore(output)

    def before_stack(
        self, stack: Stack, module: Module, args: tuple[Column, ...], kwargs: Columns
    ) -> _Call:
        self._divided = None
        self._usage.dtypes.add(models.mask_dtype(module))
        if self._is_generating or self._choice.ways.isdisjoint(LAYOUTS):
            return args, kwargs
        arguments = dict(zip(stack.parameters, args, strict=False)) | kwargs
        if getattr(module.config, "output_attentions", False):
            arguments["output_attentions"] = True
        labelled = self._labelled if stack is self._anatomy.stacks[-1] else None
        try:
            division = Division(stack, arguments, labelled, self._choice)
        except Unsuited as why:
            self._usage.obstacle = str(why)
            return args, kwargs
        self._usage.done[division.plan.way] = describe(division.plan)
        # A hook can't skip the call that it precedes, so that call takes the last part.
        *earlier, last = (division.arguments(module, part) for part in division.plan.parts)
        self._divided = division, [module.forward(**part) for part in earlier]
        return (), last

    def after_stack(self, stack: Stack, module: Module, _args: object, output: Column) -> Column:
        if self._divided is not None:
            (division, earlier), self._divided = self._divided, None
            output = division.merge(module, [*earlier, output], self._usage)
        if self._selection is not None and stack is self._anatomy.stacks[-1]:
            output = self._selection.select(output)
        return output
