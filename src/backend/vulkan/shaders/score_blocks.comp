/* GPU_SCORE_BLOCKS. A thread scores one block for one row. */
#version 450
#include "base.glsl"
#include "bytes.glsl"
#include "cache.glsl"

PARAMETERS(GpuChoose)

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    GpuChoose c = PARAMS;
    uint within = take(index, divide_up(c.n_blocks, THREADS)) * THREADS + THREAD;
    uint block = c.first_block + within;
    uint last = c.cache.block_start + (block + 1) * c.cache.block_size - 1;
    GpuRow row = Rows(c.rows.rows).at[index];
    if (within >= c.n_blocks || last > row.position)
        return;
    uint64_t pages = page_table(c.cache, Spans(c.rows.spans).at[row.span]);
    uint64_t key = cached_run(c.cache, pages, block_entry(c.cache, last), 0, false);
    uint size = c.cache.key_size;
    float score = 0;
    for (uint head = 0; head < c.heads; head++) {
        uint64_t query = place(c.queries, index * c.heads + head, size, 0);
        float product = 0;
        for (uint quad = 0; 4 * quad < size; quad++)
            product += dot(load_floats(query, quad, size), load_cached(key, quad, size));
        score += product > 0 && !is_nan(product) ? product : 0;
    }
    Floats(place(c.scores, index, c.most_blocks, block)).at[0] = score;
}
