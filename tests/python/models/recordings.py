"""The models whose logits, from other implementations, are kept in tests/recorded.

No package implements ARWKV7. Its time mix is RWKV-7's code, and the rest of it Llama's.
"""

from dataclasses import replace
from pathlib import Path

from .deepseek import GROUP_LIMITED, DeepSeekV2, DeepSeekV3, Glm4MoeLite
from .gemma4 import EXPERTS as GEMMA_EXPERTS
from .gemma4 import Gemma4
from .granite import SOFTMAX, Granite3, GraniteHybrid
from .kimi_linear import KimiLinear
from .lfm2 import SIGMOID, Lfm2, Lfm2Moe, Lfm3
from .llama import Llama, Mistral
from .model import Model
from .nemotron_h import NemotronH
from .qwen import UNSHARED, Qwen2, Qwen3, Qwen3Moe
from .qwen3_next import EXPERTS, Qwen3Next
from .qwen4 import Qwen4, Qwen4Exp, Qwen4Moe
from .qwen35 import Qwen35, Qwen35Moe
from .rope import DEEPSEEK_YARN, DYNAMIC, LINEAR, LLAMA3, LONGROPE, PROPORTIONAL, YARN
from .rwkv6 import Rwkv6
from .rwkv7 import Rwkv7
from .t5 import T5

FOLDER = Path(__file__).parents[2] / "recorded"
N_TOKENS = 24

TUNED_YARN = YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3}

ENCODER_DECODERS = {
    "t5-flan": T5(vocab=48, layers=(2, 3)),
    "t5-original": T5(vocab=48, layers=(3, 1), gated=False, tied=True, buckets=8, farthest=9),
}

MODELS: dict[str, Model] = {
    "llama": Llama(vocab=48, width=96, heads=6, kv_heads=2, head_size=24),
    "llama-linear-biases": Llama(vocab=48, rope_scaling=LINEAR, biases=True),
    "llama-llama3-tied": Llama(vocab=48, rope_scaling=LLAMA3, tied=True),
    "llama-longrope": Llama(vocab=48, rope_scaling=LONGROPE),
    "llama-proportional": Llama(vocab=48, rope_scaling=PROPORTIONAL),
    "mistral-dynamic": Mistral(vocab=48, head_size=24, rope_scaling=DYNAMIC),
    "mistral-window": Mistral(vocab=48, windows=(5, 5)),
    "qwen2-window": Qwen2(vocab=48, windows=(0, 5)),
    "rwkv7": Rwkv7(vocab=48),
    "rwkv7-head-32": Rwkv7(vocab=48, head_size=32),
    "rwkv6": Rwkv6(vocab=48),
    "qwen2-tuned-yarn": Qwen2(vocab=48, rope_scaling=TUNED_YARN),
    "qwen3-yarn-tied": Qwen3(vocab=48, head_size=24, rope_scaling=YARN, tied=True),
    "qwen3moe-unnormalised": Qwen3Moe(
        seed=1, vocab=48, experts=replace(UNSHARED, normalised=False, dense_layers=1)
    ),
    "glm4moelite": Glm4MoeLite(vocab=48),
    "qwen3next": Qwen3Next(vocab=48),
    "qwen3next-unnormalised": Qwen3Next(vocab=48, experts=replace(EXPERTS, normalised=False)),
    "qwen35-yarn": Qwen35(vocab=48, rotary_share=0.5, rope_scaling=YARN),
    "qwen35moe": Qwen35Moe(vocab=48, pattern="add", taps=3),
    "nemotron-every-kind": NemotronH("M-*EM", vocab=48),
    "nemotron-latent": NemotronH("ME*", latent=24, vocab=48),
    "granitehybrid-moe": GraniteHybrid(experts=SOFTMAX, vocab=48),
    "granitehybrid-dense-rope": GraniteHybrid(rotates=True, tied=False, vocab=48),
    "granite3": Granite3(vocab=48),
    "kimi-linear": KimiLinear(vocab=48),
    "qwen4": Qwen4(vocab=48),
    "qwen4exp": Qwen4Exp(vocab=48),
    "qwen4moe-two-tables": Qwen4Moe(vocab=48, ngram_layers=(0, 1), gate="silu", block=2, budget=6),
    "gemma4": Gemma4(vocab=48),
    "gemma4-experts-keys-as-values": Gemma4(
        "sfsf", shared=0, per_layer=0, keys_as_values=True, experts=GEMMA_EXPERTS, vocab=48
    ),
    "deepseek2-greedy": DeepSeekV2(vocab=48),
    "deepseek2-groups": DeepSeekV2(vocab=48, q_rank=24, experts=GROUP_LIMITED),
    "deepseek3": DeepSeekV3(vocab=48),
    "deepseek3-halves-mscale": DeepSeekV3(
        vocab=48, pairs_adjacent=False, rope_scaling=DEEPSEEK_YARN | {"mscale": 2.0}
    ),
    "lfm2": Lfm2(vocab=48),
    "lfm3": Lfm3(vocab=48),
    "lfm2moe": Lfm2Moe(vocab=48),
    "lfm2moe-unnormalised": Lfm2Moe(
        replace(SIGMOID, normalised=False, scale=1.5), biased=False, vocab=48, taps=4, tied=False
    ),
}
