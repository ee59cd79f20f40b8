"""What models with Llama's pre-norm blocks share, under the names that transformers gives."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .experts import Experts, fuse_gate_and_up, stack_experts
from .model import Model, silu
from .release import Release, Tensors, gguf_settings, rename

Windows = Sequence[Sequence[int]]

GGUF_NAMES = (
    (r"^model\.embed_tokens", "token_embd"),
    (r"^model\.layers", "blk"),
    (r"^model\.norm", "output_norm"),
    (r"^lm_head", "output"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(\w+)_proj", r"attn_\1"),
    (r"self_attn\.(\w+)_(layer)?norm", r"attn_\1_norm"),
    (r"mlp\.gate\.e_score_correction_bias", "exp_probs_b.bias"),
    (r"mlp\.gate\.", "ffn_gate_inp."),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.shared_experts?\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
)


def linear(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def gated_ffn(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    hidden = silu(linear(x, w, f"{name}.gate_proj")) * linear(x, w, f"{name}.up_proj")
    return linear(hidden, w, f"{name}.down_proj")


class Decoder(Model):
    """A subclass brings the token mixer. It sets its own sizes first, since __init__ draws."""

    GGUF_ARCHITECTURE: str
    MODEL_TYPE: str
    CLASS_NAME: str
    NORM_EPS = 1e-6
    GAIN_OFFSET = 0  # Added to a norm's stored weight.

    def __init__(
        self,
        seed: int = 0,
        vocab: int = 320,
        width: int = 64,
        layers: int = 2,
        ffn: int = 160,
        experts: Experts | None = None,
        tied: bool = False,
        context: int = 1024,
    ) -> None:
        super().__init__(seed)
        self.vocab, self.width, self.layers, self.ffn = vocab, width, layers, ffn
        self.experts, self.tied, self.context = experts, tied, context
        self._draw("model.embed_tokens.weight", vocab, width, spread=2 * width**-0.5)
        for layer in range(layers):
            block = f"model.layers.{layer}"
            self._draw_gain(f"{block}.input_layernorm", width)
            self._draw_gain(f"{block}.post_attention_layernorm", width)
            self._draw_mixer(block, layer)
            if experts and layer >= experts.dense_layers:
                self._draw_experts(f"{block}.mlp")
            else:
                self._draw_ffn(f"{block}.mlp", ffn)
        self._draw_gain("model.norm", width)
        if not tied:
            self._draw("lm_head.weight", vocab, width, spread=2 * width**-0.5)

    @abstractmethod
    def _draw_mixer(self, block: str, layer: int) -> None: ...

    @abstractmethod
    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        """A recurrent mixer leaves its last "state" in `carried`, which goes on to later layers."""

    @abstractmethod
    def _mixer_config(self) -> dict: ...

    @abstractmethod
    def _mixer_gguf_keys(self) -> dict: ...

    def _has_bias(self, name: str) -> bool:
        return False

    def _is_recurrent(self, layer: int) -> bool:
        return False

    def _is_quantised(self, name: str) -> bool:
        return not name.endswith(("mlp.gate.weight", "conv1d.weight"))

    def _draw_gain(self, name: str, size: int) -> None:
        self._draw(f"{name}.weight", size, mean=1 - self.GAIN_OFFSET, spread=0.25)

    def _draw_linear(self, name: str, n_out: int, n_in: int, gain: float = 1) -> None:
        self._draw(f"{name}.weight", n_out, n_in, spread=gain * n_in**-0.5)
        if self._has_bias(name):
            self._draw(f"{name}.bias", n_out, spread=0.25 * gain)

    def _draw_output(self, name: str, n_in: int) -> None:
        self._draw_linear(name, self.width, n_in, 0.3)  # In scale with the embeddings.

    def _draw_ffn(self, name: str, size: int) -> None:
        self._draw_linear(f"{name}.gate_proj", size, self.width)
        self._draw_linear(f"{name}.up_proj", size, self.width)
        self._draw_output(f"{name}.down_proj", size)

    def _draw_experts(self, mlp: str) -> None:
        """Subclasses add their shared expert."""
        self._draw_linear(f"{mlp}.gate", self.experts.count, self.width)
        if self.experts.rule == "noaux_tc":
            self._draw(f"{mlp}.gate.e_score_correction_bias", self.experts.count, spread=0.3)
        for expert in range(self.experts.count):
            self._draw_ffn(f"{mlp}.experts.{expert}", self.experts.ffn)

    def _rms(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + self.NORM_EPS)

    def _norm(self, x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
        return self._rms(x) * (self.GAIN_OFFSET + w[f"{name}.weight"])

    def _routed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        """Subclasses add their shared expert."""
        bias = w.get("mlp.gate.e_score_correction_bias", 0)
        shares = self.experts.route(linear(x, w, "mlp.gate"), bias)
        return sum(
            share[:, None] * gated_ffn(x, w, f"mlp.experts.{expert}")
            for expert, share in enumerate(shares.T)
        )

    def _feed_forward(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        return self._routed(x, w) if "mlp.gate.weight" in w else gated_ffn(x, w, "mlp")

    def _embed(self, tokens: Sequence[int]) -> np.ndarray:
        return self.weights["model.embed_tokens.weight"][list(tokens)].astype(np.float64)

    def forward(self, tokens: Sequence[int], windows: Windows | None = None) -> Tensors:
        """Attention shows token t the tokens that `windows[t]` lists, at positions 0, 1, ..."""
        outer, values, carried = self._wide(""), {}, {}
        embeddings = outer["model.embed_tokens.weight"]
        x = self._embed(tokens)
        for layer in range(self.layers):
            w = self._wide(f"model.layers.{layer}.")
            carried["layer"] = layer
            n = self._norm(x, w, "input_layernorm")
            if windows is None or self._is_recurrent(layer):
                x = x + self._mix(n, w, carried)
            else:
                x = x + np.stack([self._mix(n[list(seen)], w, carried)[-1] for seen in windows])
            n = self._norm(x, w, "post_attention_layernorm")
            x = x + self._feed_forward(n, w)
            values[f"blocks.{layer}.hook_resid_post"] = x
            if "state" in carried:
                values[f"state.{layer}"] = carried.pop("state")
        head = outer.get("lm_head.weight", embeddings)
        return {**values, "logits": self._norm(x, outer, "model.norm") @ head.T}

    def _hf(self) -> Release:
        config = {
            "architectures": [self.CLASS_NAME],
            "model_type": self.MODEL_TYPE,
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.ffn,
            "hidden_act": "silu",
            "rms_norm_eps": self.NORM_EPS,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.tied,
            **self._mixer_config(),
        }
        return Release("model.safetensors", dict(self.weights), config)

    def _hf_sharded(self) -> Release:
        return replace(self._hf(), shards=3)

    def _hf_fused_experts(self) -> Release:
        release = self._hf()
        fused = fuse_gate_and_up(stack_experts(release.tensors), ".experts.{}_proj")
        return replace(release, tensors=rename(fused, (r"(\.experts\.\w+)\.weight", r"\1")))

    def _bin(self) -> Release:
        """Unlike safetensors, a state_dict() lists a tied head."""
        release = replace(self._hf(), file_name="pytorch_model.bin")
        release.tensors.setdefault("lm_head.weight", self.weights["model.embed_tokens.weight"])
        return release

    def _bin_sharded(self) -> Release:
        return replace(self._bin(), shards=2)

    def _converted(self) -> Tensors:
        """The weights as GGUF has them, but for stacked experts and the names in GGUF_NAMES."""
        return dict(self.weights)

    def _gguf(self) -> Release:
        keys = {
            "vocab_size": self.vocab,
            "context_length": self.context,
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.ffn,
            "attention.layer_norm_rms_epsilon": self.NORM_EPS,
            **(self.experts.gguf_keys() if self.experts else {}),
            **self._mixer_gguf_keys(),
        }
        tensors = rename(stack_experts(self._converted()), *GGUF_NAMES)
        return Release("model.gguf", tensors, gguf_settings(self.GGUF_ARCHITECTURE, keys))

    def _gguf_split(self) -> Release:
        return replace(self._gguf(), shards=3)

    def _gguf_fused_experts(self) -> Release:
        release = self._gguf()
        return replace(release, tensors=fuse_gate_and_up(release.tensors, "ffn_{}_exps"))

    def _gguf_mtp(self) -> Release:
        """The multi-token-prediction head follows as one more block, which block_count counts."""
        release, block = self._gguf(), f"blk.{self.layers}."
        release.tensors |= self._spare_block(release.tensors, "blk.{}.", block)
        release.tensors |= self._spare_tensors(
            f"{block}nextn.", "eh_proj", "enorm", "hnorm", "shared_head_norm"
        )
        keys = {"block_count": self.layers + 1, "nextn_predict_layers": 1}
        release.settings |= gguf_settings(self.GGUF_ARCHITECTURE, keys)
        return release

    def _spare_block(self, tensors: Tensors, pattern: str, prefix: str) -> Tensors:
        """A copy of the last attention block under `prefix`, for a loader to skip."""
        last = pattern.format(max(i for i in range(self.layers) if not self._is_recurrent(i)))
        return {prefix + n.removeprefix(last): v for n, v in tensors.items() if n.startswith(last)}

    def _spare_tensors(self, prefix: str, *names: str) -> Tensors:
        """Norms and matrices for a loader to skip."""
        norm, matrix = (self.width,), (self.width, 2 * self.width)
        return {
            f"{prefix}{name}.weight": np.ones(norm if "norm" in name else matrix, np.float32)
            for name in names
        }
