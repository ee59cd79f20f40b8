#!/usr/bin/env python3
"""Print src/quant/codebooks.inc, from the `gguf` package, which defines the IQ formats.

scripts/make_codebooks.py > src/quant/codebooks.inc
"""

import numpy as np
from gguf import quants

# In the order of src/quant/codebooks.h. IQ1_M shares the codebook of IQ1_S.
FORMATS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
WORDS_PER_LINE = 8


def words(name: str) -> list[int]:
    """Each entry as one word, which holds the rank of each value among the format's levels."""
    codec = getattr(quants, name)
    codec.init_grid()
    entries = codec.grid.reshape(codec.grid_shape)
    ranks = np.searchsorted(np.unique(entries), entries)
    position = np.arange(entries.shape[1])
    return [int(word) for word in (ranks << (position % 4 * 8 + position // 4 * 4)).sum(axis=1)]


def main() -> None:
    print("/* Written by scripts/make_codebooks.py. codebooks.h says what the words mean. */")
    for name in FORMATS:
        print(f"/* {name} */")
        entries = words(name)
        for at in range(0, len(entries), WORDS_PER_LINE):
            print(" ".join(f"0x{word:08x}u," for word in entries[at : at + WORDS_PER_LINE]))


if __name__ == "__main__":
    main()
