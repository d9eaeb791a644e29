"""The cost model: what a stack's forward and backward pass take, from its shape and its device.

Times are in multiply-adds of a large matrix product. docs/internals/architecture.md says how the
CPU's were measured. Nothing is timed while training, so that a run repeats.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch.nn import Module

from fastcollate.leaks import models

# Each part reads all weights, and writes and adds their gradients: as much as so many tokens.
_TOKENS_FOR_WEIGHTS, _TOKENS_FOR_EMBEDDINGS = 45, 10
# The Python and the kernel launches of one layer. The GPU's is a guess on the high side: a
# millisecond of a large one, in which a small part would leave it idle.
_CPU_LAYER, _GPU_LAYER = 3e7, 7e10
# The mask and the softmax, for each head, query and key. On a CPU, dropout stops their fusion.
_SCORE, _SCORE_WITH_DROPOUT = 80, 250
_DROPOUTS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop", "dropout_rate")


class Price(NamedTuple):
    """As in the core."""

    part: float
    token: float
    pair: float
    context: float = 0.0


@dataclass(frozen=True)
class Prices:
    time: Price
    memory: Price
    is_on_cpu: bool

    @classmethod
    def of(cls, stack: Module) -> Prices:
        config = stack.config
        features, layers = _size(config, "hidden_size", 768), _size(config, "num_hidden_layers", 12)
        heads = _size(config, "num_attention_heads", 12)
        is_on_cpu = next(stack.parameters()).device.type == "cpu"
        has_dropout = any(getattr(config, name, None) for name in _DROPOUTS)
        keeps_scores = config._attn_implementation == "eager" or (is_on_cpu and has_dropout)

        token = 12.0 * features**2 * layers
        part = _TOKENS_FOR_WEIGHTS * token + layers * (_CPU_LAYER if is_on_cpu else _GPU_LAYER)
        part += _TOKENS_FOR_EMBEDDINGS * _size(config, "vocab_size", 0) * features
        score = _SCORE_WITH_DROPOUT if keeps_scores else _SCORE
        pair = layers * (2.0 * features + heads * score)
        kept_pair = layers * (3.0 * heads if keeps_scores else 1.0)
        if models.uses_flash(stack):  # It skips padding and other rows by itself.
            pair = kept_pair = 0.0
        time = Price(part, token, pair, token / 6)
        return cls(time, Price(0.0, 16.0 * features * layers, kept_pair), is_on_cpu)

    @property
    def least_gain(self) -> float:
        """A plan must promise this much, since the prices are estimates."""
        return 1.03 if self.is_on_cpu else 1.25


def _size(config: object, name: str, usual: int) -> int:
    size = getattr(config, name, None)
    return size if isinstance(size, int) and size > 0 else usual
