"""What Debian 12's Vulkan tools cannot show: cooperative matrices, and the bounds of addresses."""

import pytest
from lavapipe import agrees_with_cpu, complaints

slow = pytest.mark.slow


def test_matrices_need_subgroups_of_8(newer):
    assert "matrices of 8x8x8" in newer.features()
    for other in (newer.switched("no-matrices"), newer.switched("", subgroup=16)):
        assert not any("matrices" in feature for feature in other.features())


@pytest.mark.parametrize(("subgroup", "switches"), [(8, ""), (4, "staging")])
def test_fast_products(gander, newer, dummy_of, subgroup, switches):
    """On matrices at 8, and otherwise on int8 dot products. This driver aborts at 16."""
    agrees_with_cpu(
        gander, newer.switched(switches, subgroup), dummy_of("llama"), "--type", "q8_0", fast=True
    )


def test_the_layer_finds_an_overrun(bounded):
    assert not complaints(bounded.case("within_bounds"))
    found = complaints(bounded.case("planted_overrun", may_crash=True))  # The read does happen.
    assert "PhysicalStorageBuffer64" in found[0]


@slow
@pytest.mark.parametrize("switches", ["", "no-matrices"])
def test_every_kernel(newer, switches):
    newer.switched(switches).check_kernels()


@slow
def test_no_kernel_leaves_its_tensors(bounded):
    bounded.check_kernels("--every", 11)
