"""RWKV-7's time mix (arXiv:2503.14456), which ARWKV7 has too, under BlinkDL's names."""

import re
from collections.abc import Callable

import numpy as np

from .model import sigmoid
from .release import Tensors, concatenate, flatten
from .rwkv import first_state, group_norm, shift_mix

MIXES = "rwkvag"
RANK_NAMES = {"w": "decay", "a": "iclr", "v": "value_residual_mix", "g": "gate"}


def draw_matrices(
    draw: Callable, att: str, layer: int, heads: int, head_size: int, ranks: dict[str, int]
) -> None:
    """All but the mixes, k_k, k_a and the group norm. A pair of rank 0 is left out."""
    width = heads * head_size
    for c, rank in ranks.items():
        if not rank or (c == "v" and layer == 0):
            continue
        if c != "g":
            draw(f"{att}.{c}0", 1, 1, width, mean=-2 if c == "w" else 0)
        draw(f"{att}.{c}1", width, rank, spread=width**-0.5)
        draw(f"{att}.{c}2", rank, width, spread=rank**-0.5)
    draw(f"{att}.r_k", heads, head_size, spread=head_size**-0.5)
    for matrix in ("receptance", "key", "value", "output"):
        draw(f"{att}.{matrix}.weight", width, width, spread=width**-0.5)


def time_mix(x: np.ndarray, w: Tensors, carried: Tensors, group_norm_eps: float) -> np.ndarray:
    """Gates and normalises if `w` has the weights. `carried` keeps "v_first" and gets "state"."""
    m = {c: shift_mix(x, w[f"x_{c}"]) for c in MIXES if f"x_{c}" in w}
    r = m["r"] @ w["receptance.weight"].T
    k = m["k"] @ w["key.weight"].T
    v = m["v"] @ w["value.weight"].T
    speed = sigmoid(w["w0"].ravel() + np.tanh(m["w"] @ w["w1"]) @ w["w2"])
    decay = np.exp(-np.exp(-0.5) * speed)
    rate = sigmoid(w["a0"].ravel() + m["a"] @ w["a1"] @ w["a2"])
    gate = sigmoid(m["g"] @ w["g1"]) @ w["g2"] if "g" in m else 1
    removal = k * w["k_k"].ravel()
    k = k * (1 + (rate - 1) * w["k_a"].ravel())
    if "v_first" in carried:
        v = v + (carried["v_first"] - v) * sigmoid(w["v0"].ravel() + m["v"] @ w["v1"] @ w["v2"])
    carried.setdefault("v_first", v)

    heads, head_size = w["r_k"].shape
    by_head = (len(x), heads, head_size)
    r, k, v, decay, rate, removal = (z.reshape(by_head) for z in (r, k, v, decay, rate, removal))
    removal = removal / np.maximum(np.linalg.norm(removal, axis=-1, keepdims=True), 1e-12)
    state, y = first_state(w, heads, head_size), np.empty(by_head)
    for t in range(len(x)):
        recalled = np.einsum("hk,hkv->hv", removal[t], state)
        state = (
            decay[t, :, :, None] * state
            - np.einsum("hk,hv->hkv", removal[t] * rate[t], recalled)
            + np.einsum("hk,hv->hkv", k[t], v[t])
        )
        y[t] = np.einsum("hk,hkv->hv", r[t], state)
    carried["state"] = state

    y = group_norm(y, w, group_norm_eps) if "ln_x.weight" in w else y.reshape(x.shape)
    bonus = np.sum(r * k * w["r_k"], axis=-1, keepdims=True) * v
    return ((y + bonus.reshape(x.shape)) * gate) @ w["output.weight"].T


def transpose_low_rank(tensors: Tensors) -> Tensors:
    return {n: v.T if re.search(r"\.[wavg][12]$", n) else v for n, v in tensors.items()}


def with_dead_pair(tensors: Tensors, first_att: str) -> Tensors:
    """Layer 0 has no use for a value pair. llama.cpp fills the gap with the `a` pair."""
    return tensors | {f"{first_att}.v{i}": tensors[f"{first_att}.a{i}"] for i in range(3)}


def with_fused_mixes(tensors: Tensors, name: str, *unit_axes: int) -> Tensors:
    mixes = [f".x_{c}" for c in MIXES if any(n.endswith(f".x_{c}") for n in tensors)]
    tensors = concatenate(tensors, f".{name}", *mixes)
    shape = (len(mixes), *unit_axes, -1)
    return {n: v.reshape(shape) if n.endswith(f".{name}") else v for n, v in tensors.items()}


def with_gguf_shapes(tensors: Tensors) -> Tensors:
    tensors = transpose_low_rank(with_fused_mixes(tensors, "lerp_fused", 1, 1))
    return flatten(tensors, r"\.([wav]0|k_k|k_a|r_k)$")


def gguf_rank_keys(ranks: dict[str, int]) -> dict[str, int]:
    return {f"attention.{RANK_NAMES[c]}_lora_rank": rank for c, rank in ranks.items()}
