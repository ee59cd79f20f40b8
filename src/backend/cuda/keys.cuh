/* Which keys a query sees, and how GpuAttend numbers them. */
#ifndef BACKEND_CUDA_KEYS_CUH
#define BACKEND_CUDA_KEYS_CUH

#include "backend/cuda/cache.cuh"

constexpr uint32_t NO_KEY = UINT32_MAX;

struct Range {
    uint32_t first, end;
};

/* The positions that the query at `position` sees. */
DEVICE Range view_from(const GpuAttend &a, const GpuSpan &span, uint32_t position)
{
    if (a.cache.of_source)
        return {0, span.source_length};
    uint32_t end = position + 1;
    return {a.window && end > a.window ? end - a.window : 0,
            a.unmasked ? span.position + span.n_rows : end};
}

/* The keys of some consecutive rows of a span. With chosen blocks, that is one row. */
struct Keys {
    Range view;    /* The positions that any of them sees. */
    Range numbers; /* The keys that this split walks, from the start of a warp's worth. */
    uint32_t base; /* The position of key 0. */
    uint32_t row;
};

DEVICE Keys keys_of(const GpuAttend &a, const GpuSpan &span, Range rows, uint32_t split)
{
    uint32_t position = span.position + rows.first - span.first_row;
    Range view = {view_from(a, span, position).first,
                  view_from(a, span, position + rows.end - rows.first - 1).end};
    uint32_t base = view_from(a, span, span.position).first / GPU_PAGE_TOKENS * GPU_PAGE_TOKENS;
    Range all = {(view.first - base) / WARP * WARP, view.end - base};
    if (a.chosen) {
        uint32_t complete = (position + 1 - a.skipped_keys) / a.block_size;
        base = a.skipped_keys + complete * a.block_size;
        all = {0, (lesser(complete, a.n_chosen) + 1) * a.block_size};
    }
    uint32_t first = a.first_key + split * a.split_keys;
    return {
        view, {greater(first, all.first), lesser(first + a.split_keys, all.end)}, base, rows.first};
}

/* NO_KEY unless the split has that key, and one of the rows sees it. */
DEVICE uint32_t key_position(const GpuAttend &a, const Keys &keys, uint32_t key)
{
    if (key >= keys.numbers.end)
        return NO_KEY;
    uint32_t position = keys.base + key;
    if (a.chosen && key >= a.block_size) {
        float block =
            global<const float>(a.chosen)[size_t(keys.row) * a.n_chosen + key / a.block_size - 1];
        position = block >= 0 ? a.skipped_keys + uint32_t(block) * a.block_size + key % a.block_size
                              : NO_KEY;
        position = position < keys.base ? position : NO_KEY;
    }
    return position >= keys.view.first && position < keys.view.end ? position : NO_KEY;
}

/* The score of the key at `position`, given its product with the query at `own`. */
DEVICE float finish_score(const GpuAttend &a, float product, uint32_t head, uint32_t own,
                          uint32_t position)
{
    float score = product * a.scale;
    if (a.position_bias) {
        int reach = int(a.reach), ahead = greater(-reach, lesser(int(position - own), reach));
        score += global<const float>(
            a.position_bias)[head * (2 * a.reach + 1) + uint32_t(reach + ahead)];
    }
    return position < a.skipped_keys ? SKIPPED_SCORE : score;
}

#endif
