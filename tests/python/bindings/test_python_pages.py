"""A cache's memory is used again, but never while an array still shows it."""

import gc

from package import gander

zeroed_blocks = gander._forward.zeroed_blocks
SIZES = [1 << 20, 100, 300_001]


def test_memory_is_reused_zeroed_once_its_last_view_has_gone():
    gc.collect()  # Or an earlier cache could take the spare place midway.
    first = zeroed_blocks(SIZES)
    address = first[0].ctypes.data
    for block in first:
        block.fill(7)
    kept = first[2][5:9]
    del first, block
    second = zeroed_blocks(SIZES)
    assert second[0].ctypes.data != address
    assert kept.tolist() == [7] * 4
    del kept
    third = zeroed_blocks(SIZES)
    assert third[0].ctypes.data == address
    assert [block.size for block in third] == SIZES
    assert not any(block.any() for block in third)
