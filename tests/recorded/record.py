"""Records the logits that transformers and the `rwkv` package give for small random models,
and what transformers makes SmolLM2 and Flan-T5 say.

Run it in an environment of its own, after changing how tests/python/models draws weights:

    pip install torch transformers rwkv gguf
    PYTHONPATH=tests/python python tests/recorded/record.py [NAME...]

The files here are from transformers 5.17.0, 5.23.0 or 5.27.1 and rwkv 0.8.32, on PyTorch 2.13 or
2.16 in float32.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from models.t5 import T5
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from models import Model, Rwkv6, Rwkv7, recordings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Geese fly south in the winter because",
    "def fibonacci(n):\n    ",
    "<|im_start|>user\nSay hello in French. 🪿<|im_end|>\n<|im_start|>assistant\n",
    "The list so far: " + ", ".join(map(str, range(1, 40))) + ",",
]

CHATS = [
    (None, ["My name is Ada. Say hello.", "What do geese eat?", "What is my name?"]),
    ("Answer in one sentence.", ["Où est Paris ? 🪿", "And Rome?", "Which is larger?"]),
]
REPLY_TOKENS = 96

FLAN = "google/flan-t5-small"
TASKS = [
    "translate English to German: The geese fly south in the winter.",
    "Answer the question.\n\nWhat   colour is the sky\u2026 \U0001fabf at the \ufb01rst light?",
    "Fill in: The <extra_id_0> walks in <extra_id_1> park",
    "summarize: " + " ".join(f"On day {i}, the flock flew {7 * i} miles." for i in range(1, 60)),
]


def run_transformers(model: Model, tokens: list[int], folder: Path) -> torch.Tensor:
    loaded = AutoModelForCausalLM.from_pretrained(
        model.write(folder, "hf"), dtype=torch.float32, attn_implementation="eager"
    )
    return loaded(torch.tensor([tokens])).logits[0]


def run_t5(model: T5, tokens: list[int], folder: Path) -> torch.Tensor:
    loaded = AutoModelForSeq2SeqLM.from_pretrained(model.write(folder, "hf"), dtype=torch.float32)
    source, reply = model.split(tokens)
    return loaded(torch.tensor([source]), decoder_input_ids=torch.tensor([reply])).logits[0]


def run_rwkv(model: Model, tokens: list[int], folder: Path) -> torch.Tensor:
    is_v7 = str(int(isinstance(model, Rwkv7)))
    os.environ.update(RWKV_V7_ON=is_v7, RWKV_JIT_ON="0", RWKV_CUDA_ON="0")  # Read on import.
    sys.modules.pop("rwkv.model", None)
    # For RWKV-7 the package always asks for TorchScript, which PyTorch is dropping.
    unscripted = dict.fromkeys(("script", "script_method"), lambda function: function)
    with mock.patch.multiple(torch.jit, ScriptModule=torch.nn.Module, **unscripted):
        from rwkv.model import RWKV

    loaded = RWKV(str(model.write(folder, "pth").with_suffix("")), "cpu fp32")
    return loaded.forward(tokens, None, full_output=True)[0]


def record_replies(name: str, loader: type, prompts: list[str], file: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = loader.from_pretrained(name, dtype=torch.float32)
    cases = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        out = model.generate(
            **inputs,
            max_new_tokens=32,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = inputs.input_ids[0].tolist()
        tokens = out.sequences[0, -len(out.logits) :].tolist()
        logprobs = [round(float(row.log_softmax(-1).max()), 5) for row in out.logits]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        cases.append(dict(prompt=prompt, ids=ids, tokens=tokens, logprobs=logprobs, text=text))
    lines = ",\n".join(map(json.dumps, cases))
    (recordings.FOLDER / file).write_text(f"[\n{lines}\n]\n")


def record_smollm_chats() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    cases = []
    for system, questions in CHATS:
        messages = [dict(role="system", content=system)] if system else []
        for question in questions:
            messages.append(dict(role="user", content=question))
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
            ids = inputs.input_ids[0].tolist()
            out = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
            reply = tokenizer.decode(out[0, len(ids) :], skip_special_tokens=True)
            messages.append(dict(role="assistant", content=reply))
        cases.append(dict(messages=messages, max_tokens=REPLY_TOKENS, last_prompt=ids))
    lines = ",\n".join(map(json.dumps, cases))
    (recordings.FOLDER / "smollm2-chats.json").write_text(f"[\n{lines}\n]\n")


def main() -> None:
    models = recordings.MODELS | recordings.ENCODER_DECODERS
    for name in sys.argv[1:] or ["smollm2", "flan-t5-small", *models]:
        if name == "smollm2":
            record_replies(SMOLLM, AutoModelForCausalLM, PROMPTS, "smollm2.json")
            record_smollm_chats()
            continue
        if name == "flan-t5-small":
            record_replies(FLAN, AutoModelForSeq2SeqLM, TASKS, "flan-t5-small.json")
            continue
        model = models[name]
        run = run_rwkv if isinstance(model, Rwkv6 | Rwkv7) else run_transformers
        run = run_t5 if isinstance(model, T5) else run
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            logits = run(model, model.tokens(recordings.N_TOKENS), Path(folder))
        np.save(recordings.FOLDER / f"{name}.npy", logits.numpy())


if __name__ == "__main__":
    main()
