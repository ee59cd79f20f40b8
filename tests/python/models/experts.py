"""Mixtures of experts: how tokens are routed, and how files group the experts' matrices."""

import re
from dataclasses import dataclass

import numpy as np

from .model import sigmoid, softmax
from .release import Tensors, concatenate

# F32 moves a score by about 1e-6. A closer race could go either way in a correct engine.
MARGIN = 1e-5


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` highest scores in each row."""
    ranked = -np.sort(-scores)
    if count < scores.shape[-1]:
        margin = np.min(ranked[:, count - 1] - ranked[:, count])
        assert margin > MARGIN, "routing is nearly tied: give the model another seed"
    return scores >= ranked[:, count - 1, None]


@dataclass(frozen=True)
class Experts:
    """`rule` is DeepSeek's topk_method. The shared expert is `shared` times as wide as the rest."""

    count: int = 8
    kept: int = 3
    ffn: int = 32
    shared: int = 2
    dense_layers: int = 0
    rule: str = "greedy"
    groups: int = 1
    groups_kept: int = 1
    normalised: bool = True
    scale: float = 1.0

    def route(self, logits: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
        """Each expert's share in each token, [token, expert], with 0 where it is not chosen."""
        scores = sigmoid(logits) if self.rule == "noaux_tc" else softmax(logits)
        merit = scores + bias
        if self.rule != "greedy":
            leaders = 2 if self.rule == "noaux_tc" else 1
            by_group = np.sort(merit.reshape(len(merit), self.groups, -1))
            is_open = best(by_group[..., -leaders:].sum(-1), self.groups_kept)
            merit = np.where(np.repeat(is_open, by_group.shape[-1], axis=1), merit, -np.inf)
        shares = scores * best(merit, self.kept)
        return self.scale * shares / (shares.sum(-1, keepdims=True) if self.normalised else 1)

    def config(self) -> dict:
        return {
            "num_experts_per_tok": self.kept,
            "moe_intermediate_size": self.ffn,
            "norm_topk_prob": self.normalised,
        }

    def gguf_keys(self) -> dict:
        return {
            "expert_count": self.count,
            "expert_used_count": self.kept,
            "expert_feed_forward_length": self.ffn,
        }


def stack_experts(tensors: Tensors) -> Tensors:
    """Makes [expert, out, in] of experts.0.NAME, experts.1.NAME and so on, as experts.NAME."""
    groups: dict[str, list[np.ndarray]] = {}
    for name, values in tensors.items():
        groups.setdefault(re.sub(r"\.experts\.\d+", ".experts", name), []).append(values)
    return {n: np.stack(group) if ".experts." in n else group[0] for n, group in groups.items()}


def fuse_gate_and_up(tensors: Tensors, pattern: str) -> Tensors:
    """In stacked experts. `pattern` is part of a name, with a place for "gate" or "up"."""
    return concatenate(tensors, *map(pattern.format, ("gate_up", "gate", "up")), axis=1)
