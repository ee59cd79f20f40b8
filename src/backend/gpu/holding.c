#include "backend/gpu/holding.h"

#include <math.h>

_Static_assert((int)GPU_PAGE_TOKENS == (int)PAGE_TOKENS, "a mirror holds one page");

static uint32_t run_bytes(DataType type, size_t n)
{
    size_t bytes =
        type == TYPE_Q8_0 ? divide_up(n, GPU_Q8_NUMBERS) * GPU_Q8_BYTES : type_bytes(type, n);
    return (uint32_t)round_up(bytes, GPU_ROW_ALIGNMENT);
}

static gander_status refuse_size(const Holding *h, size_t size, size_t most, gander_error *err)
{
    if (size <= most)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "this model has heads of %zu numbers, and %s takes at most %zu; use --device cpu",
                size, h->gpu->name, most);
}

static gander_status hold_cache(Holding *h, size_t index, gander_error *err)
{
    const Cache *cache = &h->plan->caches[index];
    TRY(refuse_size(h,
                    cache->latent ? cache->key_size + cache->value_size
                                  : max_size(cache->key_size, cache->value_size),
                    GPU_MAX_HEAD_SIZE, err));
    DataType type = h->host->cache_type;
    GpuCache *own = &h->caches[index];
    *own = (GpuCache){h->page_bytes,
                      type,
                      (uint32_t)cache->heads,
                      (uint32_t)cache->key_size,
                      (uint32_t)cache->value_size,
                      run_bytes(type, cache->key_size),
                      run_bytes(type, cache->value_size),
                      .latent = cache->latent};
    own->entry_bytes = own->heads * (own->key_bytes + own->value_bytes);
    h->page_bytes += (uint64_t)PAGE_TOKENS * own->entry_bytes;
    return refuse_size(h, cache->heads * (cache->key_size + cache->value_size),
                       STAGING_BYTES / PAGE_TOKENS / sizeof(float) / 2, err);
}

static gander_status hold_tensor(Holding *h, const Op *op, gander_error *err)
{
    size_t first = op->slot.first, end = round_up(first + op->slot.count, SLOT_ALIGNMENT);
    h->first_float = h->first_float == h->end_float ? first : min_size(h->first_float, first);
    h->end_float = max_size(h->end_float, end);
    if (op_traits(op)->state != STATE_MATRIX)
        return GANDER_OK;
    return refuse_size(h, max_size(op->recurrence.key_size, op->recurrence.value_size),
                       GPU_MAX_STATE_SIZE, err);
}

gander_status holding_init(Holding *h, const bool *runs, gander_error *err)
{
    const Plan *plan = h->plan;
    size_t widest = 0;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        widest = max_size(widest, cache->heads * (cache->key_size + cache->value_size));
    h->entry = mem_alloc(widest, sizeof *h->entry);
    h->caches = mem_alloc(plan->n_caches, sizeof *h->caches);
    if (!h->entry || !h->caches)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < plan->n_ops; i++) {
        const Op *op = &plan->ops[i];
        if (runs[i] && op_traits(op)->state == STATE_CACHE)
            TRY(hold_cache(h, op->cache_write.cache, err));
        if (runs[i] && op_writes_slot(op) && op->slot.count)
            TRY(hold_tensor(h, op, err));
        if (runs[i] && op->out[0] == plan->logits)
            h->n_logits = plan_width(plan, plan->logits);
    }
    return GANDER_OK;
}

void holding_free(Holding *h)
{
    free(h->caches);
    free(h->entry);
}

static void encode_run(DataType type, uint8_t *run, const float *numbers, size_t n)
{
    if (type != TYPE_Q8_0) {
        type_info(type)->encode(run, numbers, n);
        return;
    }
    for (size_t start = 0; start < n; start += GPU_Q8_NUMBERS, run += GPU_Q8_BYTES) {
        size_t count = min_size(GPU_Q8_NUMBERS, n - start);
        float scale = 0;
        for (size_t i = 0; i < count; i++)
            scale = fmaxf(scale, fabsf(numbers[start + i]) / 127);
        memcpy(run, &scale, sizeof scale);
        for (size_t i = 0; i < count; i++) {
            float code = rintf(numbers[start + i] / scale);
            run[sizeof scale + i] = (uint8_t)(int8_t)(fabsf(code) <= 127 ? code : 0);
        }
    }
}

static void decode_run(DataType type, float *numbers, const uint8_t *run, size_t n)
{
    if (type != TYPE_Q8_0) {
        type_info(type)->decode(numbers, run, n);
        return;
    }
    for (size_t i = 0; i < n; i++) {
        const uint8_t *block = run + i / GPU_Q8_NUMBERS * GPU_Q8_BYTES;
        float scale;
        memcpy(&scale, block, sizeof scale);
        numbers[i] = scale * (float)(int8_t)block[sizeof scale + i % GPU_Q8_NUMBERS];
    }
}

static gander_status write_cache(const Holding *h, size_t index, const uint8_t *page,
                                 gander_error *err)
{
    const GpuCache *own = &h->caches[index];
    size_t size = (size_t)PAGE_TOKENS * own->entry_bytes;
    float *keys = h->entry, *values = keys + (size_t)own->heads * own->key_size;
    uint8_t *run;
    TRY(gpu_stage(h->gpu, mirror_of(h, page)->buffer->address + own->offset, size, &run, err));
    memset(run, 0, size);
    for (size_t i = 0; i < PAGE_TOKENS; i++) {
        h->host->backend->read_entry(h->host, &h->plan->caches[index], page, i, keys, values);
        for (size_t head = 0; head < own->heads; head++, run += own->key_bytes)
            encode_run(own->type, run, keys + head * own->key_size, own->key_size);
        for (size_t head = 0; head < own->heads; head++, run += own->value_bytes)
            encode_run(own->type, run, values + head * own->value_size, own->value_size);
    }
    return GANDER_OK;
}

gander_status mirror_read_cache(const Holding *h, size_t index, uint8_t *page, gander_error *err)
{
    const GpuCache *own = &h->caches[index];
    float *keys = h->entry, *values = keys + (size_t)own->heads * own->key_size;
    const uint8_t *run;
    TRY(gpu_view(h->gpu, mirror_of(h, page)->buffer->address + own->offset,
                 (size_t)PAGE_TOKENS * own->entry_bytes, &run, err));
    for (size_t i = 0; i < PAGE_TOKENS; i++) {
        for (size_t head = 0; head < own->heads; head++, run += own->key_bytes)
            decode_run(own->type, keys + head * own->key_size, run, own->key_size);
        for (size_t head = 0; head < own->heads; head++, run += own->value_bytes)
            decode_run(own->type, values + head * own->value_size, run, own->value_size);
        h->host->backend->write_entry(h->host, &h->plan->caches[index], page, i, keys, values);
    }
    return GANDER_OK;
}

gander_status mirror_read_floats(const Holding *h, float *slot, size_t first, size_t count,
                                 gander_error *err)
{
    return gpu_read(h->gpu, slot + first, slot_address(h, slot) + first * sizeof *slot,
                    count * sizeof *slot, err);
}

static uint64_t held_bytes(const Holding *h, BlockKind kind)
{
    return kind == BLOCK_PAGE ? h->page_bytes : (h->end_float - h->first_float) * sizeof(float);
}

gander_status mirror_reserve(const Holding *h, BlockKind kind, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(h, block);
    uint64_t bytes = held_bytes(h, kind) + (kind == BLOCK_SLOT ? h->n_logits * sizeof(float) : 0);
    return mirror->buffer ? GANDER_OK : gpu_allocate_block(h->gpu, bytes, &mirror->buffer, err);
}

gander_status mirror_push(const Holding *h, BlockKind kind, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(h, block);
    if (mirror->freshness >= MIRROR_SAME)
        return GANDER_OK;
    TRY(mirror_reserve(h, kind, block, err));
    GpuAddress address = mirror->buffer->address;
    if (mirror->freshness == MIRROR_BLANK)
        TRY(gpu_copy(h->gpu, address, 0, held_bytes(h, kind), err));
    else if (kind == BLOCK_SLOT)
        TRY(gpu_write(h->gpu, address, (float *)block + h->first_float, held_bytes(h, kind), err));
    else
        for (size_t i = 0; i < h->plan->n_caches; i++)
            if (h->caches[i].heads)
                TRY(write_cache(h, i, block, err));
    mirror->freshness = MIRROR_SAME;
    return GANDER_OK;
}

gander_status mirror_fetch(const Holding *h, BlockKind kind, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(h, block);
    if (mirror->freshness != MIRROR_NEWER)
        return GANDER_OK;
    if (kind == BLOCK_SLOT)
        TRY(mirror_read_floats(h, block, h->first_float, h->end_float - h->first_float, err));
    for (size_t i = 0; kind == BLOCK_PAGE && i < h->plan->n_caches; i++)
        if (h->caches[i].heads)
            TRY(mirror_read_cache(h, i, block, err));
    mirror->freshness = MIRROR_SAME;
    return GANDER_OK;
}

gander_status mirror_evict(const Holding *h, BlockKind kind, void *block, gander_error *err)
{
    TRY(mirror_fetch(h, kind, block, err));
    Mirror *mirror = mirror_of(h, block);
    gpu_release(h->gpu, mirror->buffer);
    *mirror =
        (Mirror){.freshness = mirror->freshness == MIRROR_BLANK ? MIRROR_BLANK : MIRROR_STALE};
    return GANDER_OK;
}
