"""Temporarily wraps a module's `forward` in a handler, for the current thread only.

Hooks would not do. They run in every thread, a copy of the model keeps them, a direct call of
`forward` misses them, and Dynamo doesn't notice those that are added after it has compiled.

A *handler* is a generator. It yields the arguments to call `forward` with, is sent the output, and
returns what the caller gets. So `torch.compile` compiles `forward`, and none of the handler.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import Module


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_keywords(self, kwargs: Mapping[str, Any]) -> Call:
        """The same function with these arguments alone."""
        return Call(self.function, (), dict(kwargs))


Steps: TypeAlias = Generator[Call, Any, Any]
Handler: TypeAlias = Callable[[Call], Steps]

_lock = threading.Lock()
# The active patches, by the `id` of the dict that holds the function and its key there.
_patches: dict[tuple[int, str], _Patch] = {}


@contextmanager
def intercepting(handlers: Mapping[Module, Handler]) -> Iterator[None]:
    """Within the block, each module's `forward` goes through its handler.

    Of several handlers for one module, the latest is used.
    """
    with ExitStack() as installed:
        for module, handler in handlers.items():
            installed.enter_context(
                replacing(vars(module), "forward", module.forward, handler, owner=module)
            )
        yield


@contextmanager
def replacing(
    holder: dict[str, Any],
    name: str,
    function: Callable[..., Any],
    handler: Handler,
    owner: Module | None = None,
) -> Iterator[None]:
    """Within the block, this thread's calls of `holder[name]` go through the handler.

    Other threads' calls go straight to `function`.
    """
    key, entry = (id(holder), name), (threading.get_ident(), handler)
    with _lock:
        if key not in _patches:
            _patches[key] = _Patch(holder, name, function, owner)
        patch = _patches[key]
        patch.handlers = [*patch.handlers, entry]
    try:
        yield
    finally:
        with _lock:
            patch.handlers = [other for other in patch.handlers if other is not entry]
            if not patch.handlers:
                _patches.pop(key).remove()


def own_forward(module: Module) -> Callable[..., Any] | None:
    """The `forward` that someone else has set on this very object, if any."""
    patch = _patches.get((id(vars(module)), "forward"))
    forward = (vars(module) if patch is None else patch.replaced).get("forward")
    # transformers 4 records outputs by patching `forward`, and then leaves the class's method set
    # on the object. That is no patch.
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def restore_attributes(owner: object, saved: Mapping[str, Any]) -> None:
    """Restores `vars(owner)`, except for our patches, which other threads may be using.

    The dict is not cleared first, so no attribute that stays is ever missing.
    """
    attributes = vars(owner)
    with _lock:
        is_patched = (id(attributes), "forward") in _patches or "__getstate__" in saved
        ours = {"forward", "__getstate__"} if is_patched else set()
        for name in attributes.keys() - saved.keys() - ours:
            del attributes[name]
        attributes.update({name: value for name, value in saved.items() if name not in ours})


class _Patch:
    def __init__(
        self, holder: dict[str, Any], name: str, function: Callable[..., Any], owner: Module | None
    ) -> None:
        self.handlers: list[tuple[int, Handler]] = []
        self._holder, self._owner = holder, owner
        # Another thread may have removed an earlier patch since the caller looked the function up.
        self._function = getattr(function, "_fastcollate_original", function)
        self._entries = {name: self._wrapper()}
        if owner is not None:
            # `pickle` and `copy` look this up on the object.
            self._entries["__getstate__"] = self._state_without_patch
        self.replaced = {key: holder[key] for key in self._entries if key in holder}
        holder.update(self._entries)

    def remove(self, holder: dict[str, Any] | None = None) -> None:
        holder = self._holder if holder is None else holder
        for key, ours in self._entries.items():
            if holder.get(key) is ours:
                del holder[key]
                if key in self.replaced:
                    holder[key] = self.replaced[key]

    def _state_without_patch(self) -> dict[str, Any]:
        kind: Any = type(self._owner)
        state: dict[str, Any] = dict(kind.__getstate__(self._owner))
        self.remove(state)
        return state

    def _wrapper(self) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            steps, call, output = _start(self, args, kwargs)
            while call is not None:
                try:
                    output = call.function(*call.args, **call.kwargs)
                except BaseException:
                    _close(steps)
                    raise
                call, output = _resume(steps, output)
            return output

        # `generate` and `Trainer` read the signature.
        wrapper = wraps(self._function, updated=())(torch.compiler.disable(forward, False))
        vars(wrapper)["_fastcollate_original"] = self._function
        return wrapper

    def steps(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        thread, call = threading.get_ident(), Call(self._function, args, kwargs)
        handlers = [handler for owner, handler in self.handlers if owner == thread]
        return handlers[-1](call) if handlers else unchanged(call)


def unchanged(call: Call) -> Steps:
    return (yield call)


def run(steps: Steps) -> Any:
    """Makes the calls that a handler asks for, and gives its result."""
    try:
        call, output = _resume(steps, None)
        while call is not None:
            call, output = _resume(steps, call.run())
        return output
    finally:
        steps.close()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _start(
    patch: _Patch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Steps, Call | None, Any]:
    steps = patch.steps(args, kwargs)
    call, output = _resume(steps, None)
    return steps, call, output


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _resume(steps: Steps, output: Any) -> tuple[Call | None, Any]:
    """The handler's next call, or else its result."""
    try:
        return steps.send(output), None
    except StopIteration as end:
        return None, end.value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _close(steps: Steps) -> None:
    steps.close()
