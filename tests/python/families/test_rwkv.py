"""RWKV-6 and ARWKV7 give the numbers of the float64 implementation, in every layout."""

import pytest

from models import Arwkv7, Rwkv6


@pytest.mark.parametrize(
    "sizes",
    [{}, {"width": 64, "ffn": 224, "mix_rank": 64, "decay_rank": 64}],
    ids=["usual", "ranks-equal-width"],  # In the second, only names tell orientation.
)
@pytest.mark.parametrize("layout", Rwkv6.LAYOUTS)
def test_rwkv6(check, tmp_path, layout, sizes):
    model = Rwkv6(**sizes)
    check(model, model.write(tmp_path, layout, "f16" if layout == "web-rwkv" else "bf16"))


@pytest.mark.parametrize("rescale_every", [0, 2])
def test_rwkv6_rescaled(check, tmp_path, rescale_every):
    model = Rwkv6(width=64, layers=5, rescale_every=rescale_every)
    check(model, model.write(tmp_path, "gguf"))


@pytest.mark.parametrize("group_norm", [False, True])
@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("layout", Arwkv7.LAYOUTS)
def test_arwkv7(check, tmp_path, layout, gate, group_norm):
    model = Arwkv7(gate=gate, group_norm=group_norm, tied=not gate)
    check(model, model.write(tmp_path, layout, "bf16"))


@pytest.mark.parametrize(("width", "head_size"), [(72, 8), (60, 20), (96, 96)])
@pytest.mark.parametrize(("layout", "divisor"), [("hf", 4), ("gguf", 8)])
@pytest.mark.parametrize("family", [Rwkv6, Arwkv7])
def test_odd_sizes(check, tmp_path, family, layout, divisor, width, head_size):
    model = family(vocab=301, width=width, head_size=head_size, ffn=100, layers=2, divisor=divisor)
    check(model, model.write(tmp_path, layout))


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
@pytest.mark.parametrize("family", [Rwkv6, Arwkv7])
def test_quantised(check, tmp_path, family, dtype):
    model = family()
    check(model.as_stored(dtype), model.write(tmp_path, "gguf", dtype))
