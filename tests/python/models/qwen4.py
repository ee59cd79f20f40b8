"""Qwen3.8-Flash-Next and Qwen4: residual streams, an indexer, and n-gram embeddings."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .decoder import gated_ffn, linear
from .experts import Experts
from .model import sigmoid, silu, softmax
from .qwen35 import Qwen35
from .release import Release, Tensors, concatenate, gguf_settings, rename

EXPERTS = Experts()
TABLE = "ple.ple_embedding.ngram_embedding"
HASH = ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes")
GGUF_NAMES = (
    (r"\.(hc_|input_mix_weight_)(norm|down|up)", r".\2"),
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"block_inject_weight", "inject"),
    (r"self_attn\.indexer\.([qk])_layernorm", r"indexer.\1_norm"),
    (rf".*{TABLE}", "per_layer_token_embd"),
    (r"ple\.(key|value)_proj", r"ple_\1"),
    (r"ple\.", "ple_"),
)


class Qwen4(Qwen35):
    """The indexer keeps `budget` tokens in blocks of `block`, so short prompts test it too."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen4", "qwen4_text", "Qwen4ForCausalLM"
    LAYOUTS = ("hf", "hf-interval", "hf-multimodal", "gguf", "gguf-merged")
    INDEX_HEADS, INDEX_SIZE, RANK = 6, 16, 8

    def __init__(
        self, streams: int = 3, block: int = 4, budget: int = 8, gate: str = "silu", **sizes
    ) -> None:
        self.streams, self.block, self.budget, self.gate = streams, block, budget, gate
        super().__init__(**sizes)
        for layer in range(self.layers):
            for norm in ("input", "post_attention"):
                del self.weights[f"model.layers.{layer}.{norm}_layernorm.weight"]
        del self.weights["model.norm.weight"]
        self._draw_streams("model.hyper_connection_mixer", writes=False)

    def _draw_streams(self, name: str, writes: bool = True) -> None:
        every = self.streams * self.width
        self._draw_gain(f"{name}.hc_norm", every)
        self._draw_linear(f"{name}.input_mix_weight_down", self.RANK, every, self.streams)
        self._draw_linear(f"{name}.input_mix_weight_up", every, self.RANK, 2)
        if writes:
            self._draw_linear(f"{name}.block_inject_weight", self.streams, every, self.streams)

    def _draw_mixer(self, block: str, layer: int) -> None:
        super()._draw_mixer(block, layer)
        self._draw_streams(f"{block}.attn_hyper_connection")
        self._draw_streams(f"{block}.mlp_hyper_connection")
        if not self._is_recurrent(layer):
            indexer, rows = f"{block}.self_attn.indexer", (self.INDEX_HEADS + 1) * self.INDEX_SIZE
            self._draw_linear(f"{indexer}.index_qk_proj", rows, self.width)
            self._draw_gain(f"{indexer}.q_layernorm", self.INDEX_SIZE)
            self._draw_gain(f"{indexer}.k_layernorm", self.INDEX_SIZE)

    def _output_gate(self, z: np.ndarray) -> np.ndarray:
        return sigmoid(z) if self.gate == "sigmoid" else silu(z)

    def _norm_streams(self, x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
        """`x` is [token, stream, channel]."""
        return self._rms(x) * (1 + w[f"{name}.weight"].reshape(self.streams, -1))

    def _read(self, x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
        normed = self._norm_streams(x, w, f"{name}.hc_norm")
        low = linear(normed.reshape(len(x), -1), w, f"{name}.input_mix_weight_down")
        gates = sigmoid(linear(silu(low / self.streams), w, f"{name}.input_mix_weight_up"))
        return (gates.reshape(x.shape) * normed).mean(1)

    def _write(self, x: np.ndarray, y: np.ndarray, w: Tensors, name: str) -> np.ndarray:
        normed = self._norm_streams(x, w, f"{name}.hc_norm").reshape(len(x), -1)
        shares = 2 * sigmoid(linear(normed, w, f"{name}.block_inject_weight") / self.streams)
        return x + shares[..., None] * y[:, None]

    def _visible(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        """Whether each token sees each other: [query, key]."""
        r, name = self.block, "self_attn.indexer"
        heads = linear(x, w, f"{name}.index_qk_proj").reshape(len(x), -1, self.INDEX_SIZE)
        q = self.rope.rotate(self._norm(heads[:, :-1], w, f"{name}.q_layernorm"))
        means = np.stack([heads[t : t + r, -1:].mean(0) for t in range(len(x))])
        k = self.rope.rotate(self._norm(means, w, f"{name}.k_layernorm"))[::r, 0]
        visible = np.tri(len(x), dtype=bool)
        for t in range(len(x)):
            scores = np.maximum(q[t] @ k[: (t + 1) // r].T, 0).sum(0)
            for dropped in np.argsort(-scores, kind="stable")[self.budget // r :]:
                visible[t, dropped * r : (dropped + 1) * r] = False
        return visible

    def _sparse_attention(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        q, k, v = (linear(x, w, f"self_attn.{c}_proj") for c in "qkv")
        q, gate = np.split(q.reshape(len(x), self.heads, -1), 2, axis=-1)
        k, v = (z.reshape(len(x), self.kv_heads, -1) for z in (k, v))
        q = self.rope.rotate(self._norm(q, w, "self_attn.q_norm"))
        k = self.rope.rotate(self._norm(k, w, "self_attn.k_norm"))
        k, v = (np.repeat(z, self.heads // self.kv_heads, axis=1) for z in (k, v))
        scores = np.einsum("thc,shc->hts", q, k) / self.head_size**0.5
        pattern = softmax(np.where(self._visible(x, w), scores, -np.inf))
        mixed = np.einsum("hts,shc->thc", pattern, v) * sigmoid(gate)
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def _layer(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        u = self._read(x, w, "attn_hyper_connection")
        y = self._mix(u, w, carried) if "linear_attn.A_log" in w else self._sparse_attention(u, w)
        x = self._write(x, y, w, "attn_hyper_connection")
        u = self._read(x, w, "mlp_hyper_connection")
        y = self._routed(u, w) if self.experts else gated_ffn(u, w, "mlp")
        return self._write(x, y, w, "mlp_hyper_connection")

    def _add_ngrams(self, x: np.ndarray, w: Tensors, tokens: Sequence[int]) -> np.ndarray:
        return x

    def forward(self, tokens: Sequence[int], windows: None = None) -> Tensors:
        outer, values, carried = self._wide(""), {}, {}
        embeddings = outer["model.embed_tokens.weight"]
        x = np.repeat(self._embed(tokens)[:, None], self.streams, axis=1)
        for layer in range(self.layers):
            w = self._wide(f"model.layers.{layer}.")
            x = self._layer(self._add_ngrams(x, w, tokens), w, carried)
            values[f"blocks.{layer}.hook_resid_post"] = x
            if "state" in carried:
                values[f"state.{layer}"] = carried.pop("state")
        last = self._read(x, outer, "model.hyper_connection_mixer")
        return {**values, "logits": last @ outer.get("lm_head.weight", embeddings).T}

    def _mixer_config(self) -> dict:
        return super()._mixer_config() | {
            "hc_count": self.streams,
            "hc_lowrank": self.RANK,
            "indexer_n_heads": self.INDEX_HEADS,
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.INDEX_SIZE,
            "indexer_budget": self.budget,
            "indexer_compress_ratio": self.block,
            "output_gate_type": self.gate,
        }

    def _mtp_tensors(self) -> Tensors:
        return {}

    def _mixer_gguf_keys(self) -> dict:
        keys = {
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.RANK,
            "attention.indexer.head_count": self.INDEX_HEADS,
            "attention.indexer.key_length": self.INDEX_SIZE,
            "attention.indexer.top_k": self.budget,
            "attention.compress_ratios": [self.block * (kind == "a") for kind in self.pattern],
        }
        gate = {} if self.gate == "sigmoid" else {"ssm.output_gate": self.gate}
        return super()._mixer_gguf_keys() | keys | gate

    def _converted(self) -> Tensors:
        tensors = super()._converted()
        tensors |= {n: v + 1 for n, v in tensors.items() if "hc_norm" in n or "ple.norm" in n}
        for name in [n for n in tensors if "index_qk_proj" in n]:
            layer, both = name.split(".self_attn")[0], tensors.pop(name)
            tensors[f"{layer}.indexer.q_proj.weight"] = both[: -self.INDEX_SIZE]
            tensors[f"{layer}.indexer.k_proj.weight"] = both[-self.INDEX_SIZE :]
        return rename(tensors, *GGUF_NAMES)

    def _gguf_merged(self, gate: bool = True, rates: bool = True) -> Release:
        release = super()._gguf_merged(gate, rates)
        for part in ("hc_attn", "hc_ffn"):
            names = (f"{part}_down_inject", f"{part}_down", f"{part}_inject")
            release.tensors = concatenate(release.tensors, *names)
        return release


class Qwen4Exp(Qwen4):
    """`ngram_layers` count from 0. The table has transformers' sizes for a base of 50."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen4exp", "qwen4_exp_text", "Qwen4ExpForCausalLM"
    LAYOUTS = (*Qwen4.LAYOUTS, "hf-whole-table")
    LONGEST, PER_ORDER, ROW, TAPS, END = 3, 2, 32, 4, 5
    PRIMES = (53, 59, 61, 67, 71, 73, 79, 83)
    SHARDS = 11  # Their names sort in another order than their numbers, and the last is short.

    def __init__(
        self,
        ngram_layers: Sequence[int] = (1,),
        gate: str = "sigmoid",
        experts: Experts = EXPERTS,
        **sizes,
    ) -> None:
        super().__init__(gate=gate, experts=experts, **sizes)
        self.ngram_layers, heads = ngram_layers, (self.LONGEST - 1) * self.PER_ORDER
        every = self.streams * self.width
        for i, layer in enumerate(ngram_layers):
            block, rows = f"model.layers.{layer}", np.array(self.PRIMES[i * heads :][:heads])
            multipliers = self._random.randint(2**53, 2**54, self.LONGEST, np.int64) | 1
            for name, values in zip(HASH, (multipliers, rows.cumsum() - rows, rows), strict=True):
                self.weights[f"{block}.ple.ple_embedding.{name}"] = values
            self._draw(f"{block}.{TABLE}.weight", -(-rows.sum() // 128) * 128, self.ROW)
            self._draw_linear(f"{block}.ple.key_proj", every, heads * self.ROW)
            self._draw_output(f"{block}.ple.value_proj", heads * self.ROW)
            self._draw(f"{block}.ple.conv1d.weight", every, 1, self.TAPS, spread=0.2)
            for name in ("key", "query", "conv"):
                self._draw_gain(f"{block}.ple.norm_{name}", every)

    def tokens(self, count: int) -> list[int]:
        """Some are the end of a text, which cuts an n-gram."""
        return [self.END if i % 9 == 7 else t for i, t in enumerate(super().tokens(count))]

    def _wide(self, prefix: str) -> Tensors:
        """No float holds the multipliers."""
        integers = {
            name.removeprefix(prefix): values
            for name, values in self.weights.items()
            if name.startswith(prefix) and name.endswith(HASH)
        }
        return super()._wide(prefix) | integers

    def _rows(self, w: Tensors, tokens: Sequence[int], t: int) -> list[int]:
        multipliers, offsets, sizes = (w[f"ple.ple_embedding.{name}"].tolist() for name in HASH)
        mixed, ended, hashes = tokens[t] * multipliers[0], False, []
        for back in range(1, self.LONGEST):
            token = self.END if ended or back > t else tokens[t - back]
            ended = token == self.END
            mixed ^= token * multipliers[back]
            hashes += [mixed] * self.PER_ORDER
        return [first + z % size for first, z, size in zip(offsets, hashes, sizes, strict=True)]

    def _add_ngrams(self, x: np.ndarray, w: Tensors, tokens: Sequence[int]) -> np.ndarray:
        if f"{TABLE}.weight" not in w:
            return x
        rows = [self._rows(w, tokens, t) for t in range(len(x))]
        e = w[f"{TABLE}.weight"][rows].reshape(len(x), -1)
        k = self._norm_streams(linear(e, w, "ple.key_proj").reshape(x.shape), w, "ple.norm_key")
        a = (k * self._norm_streams(x, w, "ple.norm_query")).sum(-1) / self.width**0.5
        gates = sigmoid(np.sign(a) * np.sqrt(np.maximum(abs(a), 1e-6)))
        y = gates[..., None] * linear(e, w, "ple.value_proj")[:, None]
        z = self._norm_streams(y, w, "ple.norm_conv").reshape(len(x), -1)
        z = np.pad(z, (((self.TAPS - 1) * self.LONGEST, 0), (0, 0)))
        taps = w["ple.conv1d.weight"][:, 0].T
        convolved = sum(z[i * self.LONGEST :][: len(x)] * tap for i, tap in enumerate(taps))
        return x + y + silu(convolved).reshape(x.shape)

    def _hf_whole_table(self) -> Release:
        release = super()._hf()
        release.settings |= {
            "norm_topk_prob": self.experts.normalised,
            "ple_layer_ids": [layer + 1 for layer in self.ngram_layers],
            "ple_embed_dim": (self.LONGEST - 1) * self.PER_ORDER * self.ROW,
            "ngram_size": self.LONGEST,
            "heads_per_ngram": self.PER_ORDER,
            "ple_conv_kernel_size": self.TAPS,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": self.SHARDS,
            "eos_token_id": [self.END, 0],
        }
        return release

    def _hf(self) -> Release:
        release = self._hf_whole_table()
        for name in [n for n in release.tensors if TABLE in n]:
            table = release.tensors.pop(name)
            rows = -(-len(table) // self.SHARDS)
            for i in range(self.SHARDS):
                shard = name.replace(".weight", f".shard_{i}.weight")
                release.tensors[shard] = table[i * rows : (i + 1) * rows]
        return release

    def _gguf(self) -> Release:
        release = super()._gguf()
        keys = {
            "ple.layers": list(self.ngram_layers),
            "ple.ngram_size": self.LONGEST,
            "ple.heads_per_ngram": self.PER_ORDER,
            "ple.conv_kernel": self.TAPS,
            "ple.eos_token_id": self.END,
            "embedding_length_per_layer_input": self.ROW,
        }
        for layer in self.ngram_layers:
            keys_of = ("layer_multipliers", "head_offsets", "head_vocab_sizes")
            for name, key in zip(HASH, keys_of, strict=True):
                keys[f"ple.{key}"] = release.tensors.pop(f"blk.{layer}.ple_ple_embedding.{name}")
        settings = release.settings | gguf_settings(self.GGUF_ARCHITECTURE, keys)
        return replace(release, settings=settings)


class Qwen4Moe(Qwen4Exp):
    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen4moe", "qwen4_moe_text", "Qwen4MoeForCausalLM"
    LAYOUTS = ("hf", "hf-multimodal", "gguf")


class StreamsDraftHead:
    """Qwen4's draft head. `weights` have the names that follow "mtp."."""

    def __init__(self, model: Qwen4) -> None:
        self.model, drawn = model, copy.deepcopy(model)
        drawn.pattern += "a"
        drawn._draw_gain("mtp.pre_fc_norm_embedding", model.width)
        drawn._draw_gain("mtp.pre_fc_norm_hidden", model.streams * model.width)
        drawn._draw_linear("mtp.fc_embedding", model.width, model.width)
        drawn._draw_linear("mtp.fc_hidden", model.width, model.width)
        drawn._draw_streams("mtp.hyper_connection_mixer", writes=False)
        drawn._draw_mixer("mtp.layers.0", model.layers)
        if model.experts:
            drawn._draw_experts("mtp.layers.0.mlp")
        else:
            drawn._draw_ffn("mtp.layers.0.mlp", model.ffn)
        self.weights, self._layer = drawn._wide("mtp."), drawn._wide("mtp.layers.0.")

    def _run(self, hidden: np.ndarray, tokens: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the head's own streams, and its logits."""
        m, w, outer = self.model, self.weights, self.model._wide("")
        embedded = outer["model.embed_tokens.weight"][list(tokens)]
        x = linear(m._norm(embedded, w, "pre_fc_norm_embedding"), w, "fc_embedding")[:, None]
        x = x + linear(m._norm_streams(hidden, w, "pre_fc_norm_hidden"), w, "fc_hidden")
        x = m._layer(x, self._layer, {})
        return x, m._read(x, w, "hyper_connection_mixer") @ outer["lm_head.weight"].T

    def _trunk(self, tokens: Sequence[int]) -> np.ndarray:
        return self.model.forward(tokens)[f"blocks.{self.model.layers - 1}.hook_resid_post"]

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Row t has seen token t + 1, and guesses the one after it."""
        return self._run(self._trunk(tokens[:-1]), tokens[1:])[1]

    def drafts(self, tokens: Sequence[int], count: int) -> list[int]:
        """The greedy guesses at what follows `tokens`, each from the streams of the one before."""
        hidden, guessed = self._trunk(tokens[:-1]), []
        for _ in range(count):
            streams, logits = self._run(hidden, [*tokens[1:], *guessed])
            hidden = np.concatenate([hidden, streams[-1:]])
            guessed.append(int(logits[-1].argmax()))
        return guessed

    def release(self) -> Release:
        release = self.model.release("hf")
        release.tensors |= {f"mtp.{n}": v.astype(np.float32) for n, v in self.weights.items()}
        return release
