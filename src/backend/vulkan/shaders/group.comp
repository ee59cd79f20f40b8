/* GPU_GROUP: a counting sort, in one workgroup. An expert's pairs come in any order, on which no
 * result depends. */
#version 450
#include "base.glsl"

PARAMETERS(GpuGroup)
layout(constant_id = CONSTANT_A) const uint EXPERTS = 64;

shared uint counts[EXPERTS], places[EXPERTS], tiles_used;

uint expert_of(GpuGroup g, uint pair)
{
    return min(uint(Floats(g.chosen).at[pair]), EXPERTS - 1);
}

void main()
{
    GpuGroup g = PARAMS;
    for (uint e = THREAD; e < EXPERTS; e += THREADS)
        counts[e] = 0;
    barrier();
    for (uint pair = THREAD; pair < g.n_pairs; pair += THREADS)
        atomicAdd(counts[expert_of(g, pair)], 1);
    barrier();

    /* Each thread takes a run of experts, and so sums those before it once. */
    uint run = divide_up(EXPERTS, THREADS), pair = 0, tile = 0;
    for (uint e = 0; e < min((THREAD + 1) * run, EXPERTS); e++) {
        if (e >= THREAD * run) {
            places[e] = pair;
            for (uint i = 0; i < counts[e]; i += g.tile_pairs)
                Tiles(g.tiles).at[tile + i / g.tile_pairs] =
                    GpuTile(e, pair + i, min(g.tile_pairs, counts[e] - i), 0);
        }
        pair += counts[e];
        tile += divide_up(counts[e], g.tile_pairs);
    }
    if (THREAD == THREADS - 1)
        tiles_used = tile;
    barrier();

    for (uint i = tiles_used + THREAD; i < g.n_tiles; i += THREADS)
        Tiles(g.tiles).at[i] = GpuTile(0, 0, 0, 0);
    for (uint i = THREAD; i < g.n_pairs; i += THREADS)
        Words(g.order).at[atomicAdd(places[expert_of(g, i)], 1)] = i;
}
