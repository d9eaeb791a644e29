"""What `compact` must know of a model, as far as that can be read without running it.

A *stack* is the innermost model of transformers that takes tokens: an encoder or a decoder, with
its embeddings and layers but no head. These records name modules and hold none, so a cache of them
keeps no model alive.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from fastcollate.base import private_api
from fastcollate.model import causality, properties
from fastcollate.model.intercept import own_forward
from fastcollate.model.properties import unwrapped

# Which of a stack's outputs a head uses. "tokens": those at real tokens and at labels. "pooled":
# also the one that it pools. "all": every one, padding included.
HeadKind: TypeAlias = Literal["tokens", "pooled", "all", "unknown"]

_HEADS: dict[HeadKind, str] = {
    "all": "QuestionAnswering",
    "pooled": "(SequenceClassification|MultipleChoice|NextSentencePrediction|PreTraining)$",
    "tokens": "(CausalLM|LMHeadModel|MTModel|MaskedLM|ConditionalGeneration|TokenClassification)$",
}
_MIXING = (nn.Conv1d, nn.Conv2d, nn.RNNBase)
# Models with such a setting cut a row into blocks, or pool over it, by its padded width.
_BY_WIDTH = re.compile("block_size|block_per_row|landmarks|num_hash|chunk_length")
_SENTENCE_MODULES = {"SentenceTransformer", "CrossEncoder", "Transformer", "Pooling"}
_SENTENCE_MODULES |= {"Dense", "Normalize", "LogitScore"}
_STATIC_ROPE = {"default", "linear", "llama3", "yarn", "proportional"}


@dataclass(frozen=True)
class StackInfo:
    name: str
    # The names of the layers, relative to the stack.
    layers: tuple[str, ...]
    is_causal: bool
    has_pooler: bool
    # Whether positions enter by plain RoPE alone, so that shifting a whole row changes nothing.
    has_relative_positions: bool
    # The widest batch in which a token's position is encoded as it is in a narrower one.
    stable_width: int | None
    # Why its layers can't take the unique tokens, and why its rows can't be split.
    join_obstacle: str | None
    split_obstacle: str | None
    # Llama 4's layers count positions themselves, which matters only from this many tokens on.
    most_tokens: int | None
    # What the checks have found, by the settings that they ran with.
    checks: dict[Any, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, name: str, stack: Module, model: Module) -> StackInfo:
        parts, config = list(stack.modules()), stack.config
        is_causal = causality.is_causal(stack, model)
        layers, ropes = _layers(stack), _rope_settings(config)
        coupling = _coupling(parts)
        most_tokens = min((vars(p)["floor_scale"] - 1 for p in parts if _scales(p)), default=None)
        is_relative = (
            bool(ropes)
            and all(_rope_type(rope) in _STATIC_ROPE for rope in ropes)
            and not any("llama_4_scaling_beta" in rope for rope in ropes)
            and most_tokens is None
            and "position_ids" in parameters_of(stack)
        )
        return cls(
            name,
            layers,
            is_causal,
            stack._modules.get("pooler") is not None,
            is_relative,
            _stable_width(config, ropes),
            coupling or _join_obstacle(stack, layers),
            coupling or _split_obstacle(config, parts, is_causal),
            most_tokens,
        )


@dataclass(frozen=True)
class ModelInfo:
    """An outermost model of transformers, with its head."""

    name: str
    # In the order of the modules, so a decoder is the last. Their names are relative to this model.
    stacks: tuple[StackInfo, ...]
    head: HeadKind
    # Whether its head gives a logit for each word of the vocabulary.
    has_lm_head: bool
    is_encoder_decoder: bool
    checks: dict[Any, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, name: str, model: Module) -> ModelInfo:
        found = {name: part for name, part in model.named_modules() if _takes_tokens(part)}
        stacks = tuple(
            StackInfo.of(name, part, model)
            for name, part in found.items()
            if not any(other is not part and _takes_tokens(other) for other in part.modules())
        )
        has_lm_head = model.get_output_embeddings() is not None
        return cls(name, stacks, _head_kind(model), has_lm_head, causality.has_encoder(model))


@dataclass(frozen=True)
class RootInfo:
    """What is known of the root: the module that the user passed, with all its wrappers."""

    models: tuple[ModelInfo, ...]
    # Whether it runs code that we don't know on the outputs of the models that it holds.
    is_wrapper: bool
    is_sharded: bool
    is_compiled: bool
    # Why no call can be compacted, if that is so.
    obstacle: str | None
    checks: dict[Any, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, root: Module) -> RootInfo:
        """Inspects `root`, and caches that while its modules keep their class and `forward`."""
        parts = list(root.modules())
        signature = [(type(part), _implementation(part)) for part in parts]
        known = _known.get(root)
        if known is None or known[0] != signature:
            known = _known[root] = signature, cls._read(root, parts)
        return known[1]

    @classmethod
    def _read(cls, root: Module, parts: list[Module]) -> RootInfo:
        found = (ModelInfo.of(name, model) for name, model in _outermost_models(root, ""))
        infos = tuple(info for info in found if info.stacks)
        compiled = [part for part in parts if _is_compiled(part)]
        obstacle = None if infos else "the model holds no text model of transformers"
        if any(isinstance(part, nn.DataParallel) for part in parts):
            obstacle = "DataParallel calls copies of the model; start a process for each GPU"
        if any(map(_is_one_graph, compiled)):
            obstacle = "the model is compiled with fullgraph=True; compile it without"
        if any(type(part).__name__ == "MultiVectorEncoder" for part in parts):
            obstacle = "a multi-vector encoder reads the padding that expands its queries"
        is_wrapper = not (_is_transformers(inner := unwrapped(root)) or _masks_its_padding(inner))
        return cls(infos, is_wrapper, properties.is_sharded(root), bool(compiled), obstacle)

    @property
    def has_unknown_head(self) -> bool:
        return self.is_wrapper or any(model.head == "unknown" for model in self.models)


_known: WeakKeyDictionary[Module, tuple[list[Any], RootInfo]] = WeakKeyDictionary()


def parameters_of(module: Module) -> tuple[str, ...]:
    """The parameter names of the module class's `forward`, in order."""
    return _parameters(type(module).forward)


@cache
def _parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def defining_module(function: Any) -> str:
    """The name of the Python module that a hook or a `forward` comes from."""
    function = inspect.unwrap(function)
    return str(getattr(getattr(function, "func", function), "__module__", None))


def _implementation(module: Module) -> tuple[str | None, bool]:
    forward = own_forward(module)
    return forward and defining_module(forward), module._compiled_call_impl is None


def _is_transformers(module: Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _takes_tokens(module: Module) -> bool:
    is_model = _is_transformers(module)
    return is_model and {"input_ids", "attention_mask"} <= set(parameters_of(module))


def _outermost_models(module: Module, name: str) -> Iterable[tuple[str, Module]]:
    if _is_transformers(module):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _outermost_models(child, f"{name}.{child_name}".removeprefix("."))


def _masks_its_padding(module: Module) -> bool:
    """Whether the module has only those sentence-transformers heads that ignore the padding."""
    if _is_transformers(unwrapped(module)):
        return True
    is_theirs = type(module).__module__.startswith("sentence_transformers.")
    if not is_theirs or type(module).__name__ not in _SENTENCE_MODULES:
        return False
    return type(module).__name__ == "Dense" or all(map(_masks_its_padding, module.children()))


def _is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _is_one_graph(compiled: Module) -> bool:
    context = vars(compiled).get("dynamo_ctx")
    if context is None:  # `Module.compile` keeps it in a closure.
        context = inspect.getclosurevars(compiled._compiled_call_impl).nonlocals.get("self")
    return bool(getattr(context, "fullgraph", False))


def _head_kind(model: Module) -> HeadKind:
    """The head's kind, by the name of its transformers class. The tests check every such class."""
    if not defining_module(model.forward).startswith(("transformers.", "liger_kernel.")):
        return "unknown"
    if private_api.OWN_LOSS_FUNCTION.name in vars(model) or "sequence_summary" in model._modules:
        return "unknown"
    name = next(k.__name__ for k in type(model).__mro__ if k.__module__.startswith("transformers."))
    found = (kind for kind, pattern in _HEADS.items() if re.search(pattern, name))
    is_bare = not any(_takes_tokens(part) for part in model.modules() if part is not model)
    return next(found, "tokens" if is_bare else "unknown")


def _layers(stack: Module) -> tuple[str, ...]:
    """The layers' names: members of the outermost `ModuleList`s in which one takes a mask."""
    found: list[str] = []
    for name, part in stack.named_modules():
        is_inner = any(name.startswith(f"{layer}.") for layer in found)
        if isinstance(part, nn.ModuleList) and not is_inner and any(map(layer_parameters, part)):
            found += [f"{name}.{number}" for number in range(len(part))]
    return tuple(found)


def layer_parameters(layer: Module | None) -> tuple[str, ...]:
    """The layer's parameter names, inside any torch wrappers; none without `attention_mask`."""
    each = map(parameters_of, layer.modules() if layer is not None else ())
    return next((names for names in each if "attention_mask" in names), ())


def _coupling(parts: list[Module]) -> str | None:
    if any(isinstance(part, _BatchNorm) for part in parts):
        return "batch norm in the model's layers couples the rows"
    if any(vars(part).get("expert_capacity") is not None for part in parts):
        return "the model's experts have a capacity, which all rows and their padding compete for"
    return None


def _join_obstacle(stack: Module, layers: tuple[str, ...]) -> str | None:
    parts = [part for name in layers for part in stack.get_submodule(name).modules()]
    if not layers:
        return "the model has no list of layers that take an attention mask"
    if any(isinstance(part, _MIXING) for part in parts):
        return "the model's layers mix tokens by convolutions or recurrence"
    if any("Indexer" in type(part).__name__ for part in parts):
        return "the model's layers select the keys that they attend to"
    if any(vars(part).get("chunk_size_feed_forward") for part in parts):
        return "the model's layers cut the rows into chunks"
    if any("rope_type" in vars(part) for part in parts) and not all(
        _rope_type(rope) in _STATIC_ROPE for rope in _rope_settings(stack.config)
    ):
        return "the model's layers choose their RoPE by the batch's width"
    return None


def _split_obstacle(config: object, parts: list[Module], is_causal: bool) -> str | None:
    if not is_causal and any(isinstance(part, _MIXING) for part in parts):
        return "the model's convolutions or recurrent layers see the padding"
    if any(_BY_WIDTH.search(name) for name in vars(config)):
        return "the model's attention depends on the batch's width"
    return None


def _scales(module: Module) -> bool:
    return bool(vars(module).get("attn_temperature_tuning"))


def _rope_settings(config: object) -> list[dict[str, Any]]:
    """The config's RoPE parameters, with one dict for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return [one for one in rope.values() if isinstance(one, dict)] or [rope] * bool(rope)


def _rope_type(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def _stable_width(config: object, ropes: list[dict[str, Any]]) -> int | None:
    """The widest batch at which RoPE keeps its frequencies; `None` if it always does.

    Dynamic RoPE and LongRoPE choose their frequencies by the batch's last position.
    """
    names = ("original_max_position_embeddings", "max_position_embeddings")
    for rope in ropes:
        if _rope_type(rope) == "longrope" or "dynamic" in _rope_type(rope):
            sizes = [rope.get(names[0]), *(getattr(config, name, None) for name in names)]
            return min((int(size) for size in sizes if size), default=0)
    return None
