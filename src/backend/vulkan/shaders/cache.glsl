/* A run of a KV page: one head's key or value at one position. */

layout(constant_id = CONSTANT_D) const uint CACHE_TYPE = TYPE_F16;

uint64_t page_table(GpuCache cache, GpuSpan span)
{
    return span.pages + 8 * (cache.of_source != 0 ? span.first_source_page : 0);
}

/* The position to give cached_run() for the block that ends at `last`. */
uint block_entry(GpuCache cache, uint last)
{
    return last - last % GPU_PAGE_TOKENS + last % GPU_PAGE_TOKENS / max(cache.block_size, 1);
}

uint64_t cached_run(GpuCache cache, uint64_t pages, uint position, uint head, bool is_value)
{
    uint within = is_value ? cache.heads * cache.key_bytes + head * cache.value_bytes
                           : head * cache.key_bytes;
    uint page = position / GPU_PAGE_TOKENS * cache.n_groups + cache.group;
    return Addresses(pages).at[page] + cache.offset +
           (position % GPU_PAGE_TOKENS * cache.entry_bytes + within);
}

/* Numbers 4 quad to 4 quad + 3 of a run that has the first of them, with 0 for its padding. */
vec4 load_cached(uint64_t run, uint quad, uint size)
{
    vec4 x;
    if (CACHE_TYPE == TYPE_F32) {
        x = FloatQuads(run).at[quad];
    } else if (CACHE_TYPE == TYPE_F16) {
        x = unpack_halves(WordPairs(run).at[quad]);
    } else {
        Words block = Words(run + quad / 8 * GPU_Q8_BYTES);
        x = uintBitsToFloat(block.at[0]) * unpack_bytes(block.at[1 + quad % 8]);
    }
    return RAGGED ? mix(vec4(0), x, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(size))) : x;
}

/* Numbers that one thread stores together. */
const uint CACHE_PIECE = CACHE_TYPE == TYPE_Q8_0 ? GPU_Q8_NUMBERS : 4;

void store_cached(uint64_t run, uint piece, uint64_t floats, uint size)
{
    if (CACHE_TYPE == TYPE_F32) {
        FloatQuads(run).at[piece] = load_floats(floats, piece, size);
    } else if (CACHE_TYPE == TYPE_F16) {
        WordPairs(run).at[piece] = pack_halves(load_floats(floats, piece, size));
    } else {
        vec4 x[GROUP / 4];
        uvec4 codes[2];
        UNROLLED(i, GROUP / 4)
            x[i] = load_floats(floats, 8 * piece + i, size);
        Words block = Words(run + piece * GPU_Q8_BYTES);
        block.at[0] = floatBitsToUint(quantise(x, codes));
        UNROLLED(i, GROUP / 4)
            block.at[1 + i] = codes[i / 4][i % 4];
    }
}
