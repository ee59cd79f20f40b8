"""TransformerLens's short names for hook points."""

from __future__ import annotations

import re

_ACTIVATIONS = {
    "attn": "pattern",
    "attn_logits": "attn_scores",
    "query": "q",
    "key": "k",
    "value": "v",
    "mlp_pre": "pre",
    "mlp_post": "post",
}
_PARTS = {"a": "attn", "attention": "attn", "m": "mlp", "b": "", "block": "", "blocks": ""}
_USUAL_PARTS = {
    **dict.fromkeys(
        ["q", "k", "v", "z", "rot_q", "rot_k", "attn_scores", "pattern", "result"], "attn"
    ),
    **dict.fromkeys(["pre", "pre_linear", "post"], "mlp"),
}


def get_act_name(name: str, layer: int | str | None = None, layer_type: str | None = None) -> str:
    """Spells out a short name: `("k", 6)`, `"k6"`, `("scale", 4, "ln1")` or `"scale4ln1"`."""
    if layer is None and layer_type is None and ("." in name or name.startswith("hook_")):
        return name
    if joined := re.fullmatch(r"([a-z_]+)(\d+)(.*)", name):
        name, layer, layer_type = joined.groups()
    name = _ACTIVATIONS.get(name, name)
    part = _PARTS.get(layer_type, layer_type) if layer_type else _USUAL_PARTS.get(name)
    if layer is None:
        return f"ln_final.hook_{name}" if name in ("scale", "normalized") else f"hook_{name}"
    return ".".join(filter(None, ["blocks", str(layer), part, f"hook_{name}"]))
