/* GPU_CHOOSE_BLOCKS. A workgroup takes a row. Nothing is sorted: it finds the score of the worst
 * block to keep, and then each thread lists the kept blocks of its own run, in order. */
#version 450
#include "base.glsl"
#include "team.glsl"

PARAMETERS(GpuChoose)

shared uvec2 counts[THREADS]; /* Of each thread's blocks: those above the cut, and those at it. */

/* The highest score that `wanted` blocks reach, or 0. Each round finds two of its bits. */
uint find_cut(Words scores, uint n_blocks, uint wanted)
{
    uint cut = 0;
    for (int shift = 30; shift >= 0; shift -= 2) {
        uvec4 tries = cut | uvec4(0, 1, 2, 3) << shift;
        vec4 reached = vec4(0);
        for (uint block = THREAD; block < n_blocks; block += THREADS)
            reached += vec4(greaterThanEqual(uvec4(scores.at[block]), tries));
        reached = team_sum(reached, THREADS);
        UNROLLED(i, 4)
            cut = reached[i] >= wanted ? tries[i] : cut;
    }
    return cut;
}

void main()
{
    uint row = WORKGROUP_INDEX;
    if (row >= push.n_groups)
        return;
    GpuChoose c = PARAMS;
    Words scores = Words(place(c.scores, row, c.most_blocks, 0));
    Floats chosen = Floats(place(c.chosen, row, c.n_chosen, 0));
    uint n_blocks = (Rows(c.rows.rows).at[row].position + 1 - c.cache.block_start) / c.cache.block_size;
    uint cut = find_cut(scores, n_blocks, c.n_chosen);

    uint each = divide_up(n_blocks, THREADS), first = THREAD * each;
    uint end = min(first + each, n_blocks);
    uvec2 own = uvec2(0), before = uvec2(0);
    for (uint block = first; block < end; block++)
        own += uvec2(scores.at[block] > cut, scores.at[block] == cut);
    counts[THREAD] = own;
    barrier();
    uint ties = c.n_chosen; /* So many of those at the cut are kept, lowest first. */
    for (uint other = 0; other < THREADS; other++) {
        before += other < THREAD ? counts[other] : uvec2(0);
        ties -= counts[other].x;
    }
    for (uint block = first; block < end; block++) {
        uint score = scores.at[block];
        if (score > cut || (score == cut && before.y < ties))
            chosen.at[before.x + min(before.y, ties)] = block;
        before += uvec2(score > cut, score == cut);
    }
    for (uint i = n_blocks + THREAD; i < c.n_chosen; i += THREADS)
        chosen.at[i] = -1;
}
