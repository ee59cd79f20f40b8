"""Small random models: written in every published layout, and run in NumPy as a reference."""

from .arwkv7 import Arwkv7
from .deepseek import BIASED, GREEDY, GROUP_LIMITED, DeepSeekV2, DeepSeekV3, Glm4MoeLite, KimiK2
from .draft_head import DraftHead
from .experts import Experts
from .gemma4 import Gemma4
from .granite import Granite3, GraniteHybrid
from .kimi_linear import KimiLinear
from .lfm2 import Lfm2, Lfm2Moe, Lfm3
from .llama import Llama, Mistral
from .model import BOUND, Model, nmse
from .nemotron_h import NemotronH
from .qwen import Qwen2, Qwen3, Qwen3Moe
from .qwen3_next import Qwen3Next
from .qwen4 import Qwen4, Qwen4Exp, Qwen4Moe, StreamsDraftHead
from .qwen35 import Qwen35, Qwen35Moe
from .release import Blocks, Fp8, Release, dense_view
from .rope import DEEPSEEK_YARN, DYNAMIC, LINEAR, LLAMA3, LONGROPE, YARN
from .rwkv6 import Rwkv6
from .rwkv7 import Rwkv7

__all__ = [
    "BIASED",
    "BOUND",
    "DEEPSEEK_YARN",
    "DYNAMIC",
    "GREEDY",
    "GROUP_LIMITED",
    "LINEAR",
    "LLAMA3",
    "LONGROPE",
    "YARN",
    "Arwkv7",
    "Blocks",
    "DeepSeekV2",
    "DeepSeekV3",
    "DraftHead",
    "Experts",
    "Fp8",
    "Gemma4",
    "Glm4MoeLite",
    "Granite3",
    "GraniteHybrid",
    "KimiK2",
    "KimiLinear",
    "Lfm2",
    "Lfm2Moe",
    "Lfm3",
    "Llama",
    "Mistral",
    "Model",
    "NemotronH",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Qwen3Next",
    "Qwen4",
    "Qwen4Exp",
    "Qwen4Moe",
    "Qwen35",
    "Qwen35Moe",
    "Release",
    "Rwkv6",
    "Rwkv7",
    "StreamsDraftHead",
    "dense_view",
    "nmse",
]
