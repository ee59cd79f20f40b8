"""The lens and the cache's helpers, where the residual is not a plain sum of layers' outputs."""

import numpy as np
import pytest
from package import gander

from models import BOUND, Gemma4, Qwen4Exp, nmse


def test_hooks_and_the_lens_see_the_streams(tmp_path):
    model = Qwen4Exp()
    loaded, tokens = gander.load(model.write(tmp_path, "hf"), precision="exact"), model.tokens(20)
    logits, cache = loaded.run_with_cache([tokens])
    streams = cache.accumulated_resid()
    assert streams.shape == (model.layers + 1, 1, len(tokens), model.streams, model.width)
    assert np.array_equal(loaded.logit_lens(streams)[-1], logits)
    added = cache["blocks.2.ln2.hook_stream_write"][..., None] * cache["mlp_out", 2][:, :, None]
    assert nmse(cache["resid_mid", 2] + added, cache["resid_post", 2]) < BOUND
    assert cache["ln_final.hook_out"].shape == (1, len(tokens), model.width)
    with pytest.raises(gander.UnsupportedError, match="several streams"):
        cache.decompose_resid()


def test_the_lens_caps_its_logits(tmp_path):
    model = Gemma4()
    loaded = gander.load(model.write(tmp_path, "hf"), precision="exact")
    expected = model.forward(model.tokens(9))
    last = expected[f"blocks.{model.layers - 1}.hook_resid_post"]
    assert nmse(np.asarray(loaded.logit_lens(last)), expected["logits"]) < BOUND
    with pytest.raises(gander.UnsupportedError, match="do not add up"):
        loaded.run_with_cache([[1, 2]])[1].decompose_resid()
