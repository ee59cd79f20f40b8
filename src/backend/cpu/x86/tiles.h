/* AMX's instructions. A tile register has up to 16 rows of 64 bytes, and is named by a constant.
 *
 * These are assembly because GCC's intrinsics do not tell it all the memory that they read. */
#ifndef BACKEND_CPU_X86_TILES_H
#define BACKEND_CPU_X86_TILES_H

#define TILE_LOAD_CONFIG(config) __asm__ volatile("ldtilecfg %0" : : "m"(config))
#define TILE_STORE_CONFIG(config) __asm__ volatile("sttilecfg %0" : "=m"(config))
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))

#define TILE_MOVE(rest, tile, base, stride) \
    __asm__ volatile("tile" rest : : "i"(tile), "r"(base), "r"((size_t)(stride)) : "memory")
#define TILE_LOAD(tile, from, stride) TILE_MOVE("loadd (%1,%2), %%tmm%c0", tile, from, stride)
#define TILE_STORE(tile, to, stride) TILE_MOVE("stored %%tmm%c0, (%1,%2)", tile, to, stride)
/* A load of rows that need not stay in the L1 cache. */
#define TILE_STREAM(tile, from, stride) TILE_MOVE("loaddt1 (%1,%2), %%tmm%c0", tile, from, stride)

/* sums[m][n] += a[m][k] . b[k][n] for every k, where each element has four bytes. */
#define TILE_DOT(instruction, sums, a, b) \
    __asm__ volatile(instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(a), "i"(b))
#define TILE_DOT_BYTES(sums, a, b) TILE_DOT("tdpbssd", sums, a, b) /* Signed. */
#define TILE_DOT_BF16(sums, a, b) TILE_DOT("tdpbf16ps", sums, a, b)

#endif
