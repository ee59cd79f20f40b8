"""Rotary position embeddings: their scalings, and how files state them."""

from dataclasses import dataclass

import numpy as np

# Values for `rope_scaling`, with both keys that the kind goes under.
LINEAR = {"type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
DYNAMIC = {"type": "dynamic", "factor": 2.0}
LONGROPE = {  # For heads of 16.
    "rope_type": "longrope",
    "original_max_position_embeddings": 128,
    "factor": 8.0,
    "short_factor": [1, 1.1, 1.3, 1.6, 2.0, 2.5, 3.0, 4.0],
    "long_factor": [1, 2, 3, 4, 5, 6, 7, 8],
}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}
DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}


@dataclass
class Rope:
    """Turns a head's first `size` channels. `scaling` is an object as config.json has it."""

    size: int
    theta: float
    scaling: dict | None = None
    pairs_adjacent: bool = False

    @property
    def kind(self) -> str:
        scaling = self.scaling or {}
        return scaling.get("rope_type", scaling.get("type", "default"))

    def plain_frequencies(self) -> np.ndarray:
        return self.theta ** (-np.arange(0, self.size, 2) / self.size)

    def frequencies(self) -> np.ndarray:
        """For sequences within the length at which dynamic scaling and longrope set in."""
        if self.kind in ("default", "dynamic"):
            return self.plain_frequencies()
        if self.kind == "longrope":
            return self.plain_frequencies() / self.scaling["short_factor"]
        if self.kind == "proportional":
            turns = np.arange(0, self.size, 2) < self.size * self.scaling["partial_rotary_factor"]
            return self.plain_frequencies() * turns / self.scaling["factor"]
        kept = {"linear": lambda: 0, "llama3": self._llama3_kept, "yarn": self._yarn_kept}
        share = kept[self.kind]()
        return self.plain_frequencies() * (share + (1 - share) / self.scaling["factor"])

    def _turns_in_original_context(self) -> np.ndarray:
        context = self.scaling["original_max_position_embeddings"]
        return context * self.plain_frequencies() / (2 * np.pi)

    def _llama3_kept(self) -> np.ndarray:
        low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
        return np.clip((self._turns_in_original_context() - low) / (high - low), 0, 1)

    def _yarn_kept(self) -> np.ndarray:
        """The ramp runs between the pairs that turn beta_fast and beta_slow times."""
        betas = np.array([self.scaling.get("beta_fast", 32), self.scaling.get("beta_slow", 1)])
        fastest = self._turns_in_original_context()[0]
        first, last = np.log(fastest / betas) / np.log(self.theta) * self.size / 2
        if self.scaling.get("truncate", True):
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        return 1 - np.clip((np.arange(self.size // 2) - first) / max(last - first, 1e-3), 0, 1)

    def _yarn_gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * np.log(self.scaling["factor"])

    def score_gain(self) -> float:
        """What DeepSeek's YaRN multiplies attention scores by."""
        if self.kind != "yarn":
            return 1
        return self._yarn_gain(self.scaling.get("mscale_all_dim", 0)) ** 2

    def amplitude(self) -> float:
        if self.kind == "longrope":
            context = self.scaling["original_max_position_embeddings"]
            return np.sqrt(1 + np.log(self.scaling["factor"]) / np.log(context))
        if self.kind != "yarn":
            return 1
        implied = self._yarn_gain(self.scaling.get("mscale", 1)) / self.score_gain() ** 0.5
        return self.scaling.get("attention_factor", implied)

    def _positions(self, count: int) -> np.ndarray:
        return np.arange(count)[:, None, None]

    def rotate(self, x: np.ndarray) -> np.ndarray:
        """On [token, head, channel]. A pair of channels is a complex number."""
        pair = np.arange(self.size // 2)
        real, imaginary = (
            (2 * pair, 2 * pair + 1) if self.pairs_adjacent else (pair, pair + len(pair))
        )
        angles = self._positions(len(x)) * self.frequencies()
        turned = (x[..., real] + 1j * x[..., imaginary]) * self.amplitude() * np.exp(1j * angles)
        out = x.copy()
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    def config(self) -> dict:
        return {"rope_theta": self.theta, "rope_scaling": self.scaling}

    def gguf_keys(self) -> dict:
        """llama3 has none: it is a tensor of divisors."""
        keys = {"rope.dimension_count": self.size, "rope.freq_base": self.theta}
        if self.kind not in ("linear", "yarn"):
            return keys
        keys["rope.scaling.type"] = self.kind
        for name, key, convert in (
            ("factor", "factor", float),
            ("original_max_position_embeddings", "original_context_length", int),
            ("beta_fast", "yarn_beta_fast", float),
            ("beta_slow", "yarn_beta_slow", float),
            ("truncate", "yarn_truncate", bool),
            ("mscale_all_dim", "yarn_log_multiplier", lambda strength: 0.1 * strength),
        ):
            if name in self.scaling:
                keys[f"rope.scaling.{key}"] = convert(self.scaling[name])
        return keys

    def respelled(self, config: dict) -> dict:
        """`config` as transformers 5 writes it, with all of RoPE under rope_parameters."""
        config = dict(config)
        parameters = {**(config.pop("rope_scaling") or {}), "rope_type": self.kind}
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in config:
                parameters[key] = config.pop(key)
        return config | {"rope_parameters": parameters}
