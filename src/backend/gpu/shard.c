#include "backend/gpu/shard.h"

#include <math.h>

_Static_assert((int)GPU_PAGE_TOKENS == (int)PAGE_TOKENS, "a mirror holds one page");

static uint32_t run_bytes(DataType type, size_t n)
{
    size_t bytes =
        type == TYPE_Q8_0 ? divide_up(n, GPU_Q8_NUMBERS) * GPU_Q8_BYTES : type_bytes(type, n);
    return (uint32_t)round_up(bytes, GPU_ROW_ALIGNMENT);
}

static gander_status refuse_size(const Shard *shard, size_t size, size_t most, gander_error *err)
{
    if (size <= most)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "this model has heads of %zu numbers, and %s takes at most %zu; use --device cpu",
                size, shard->gpu->name, most);
}

static bool holds_cache(const Shard *shard, size_t index, size_t group)
{
    return shard->caches[index].heads && shard->plan->caches[index].group == group;
}

static size_t entries_in_page(const GpuCache *cache)
{
    return divide_up(PAGE_TOKENS, max_size(cache->block_size, 1));
}

/* The size of this GPU's mirror of a page. */
static uint64_t held_page_bytes(const Shard *shard, size_t group)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < shard->plan->n_caches; i++)
        if (holds_cache(shard, i, group))
            bytes += entries_in_page(&shard->caches[i]) * shard->caches[i].entry_bytes;
    return bytes;
}

static gander_status add_cache(Shard *shard, size_t index, gander_error *err)
{
    const Cache *cache = &shard->plan->caches[index];
    TRY(refuse_size(shard,
                    cache->latent ? cache->key_size + cache->value_size
                                  : max_size(cache->key_size, cache->value_size),
                    GPU_MAX_HEAD_SIZE, err));
    DataType type = shard->host->cache_type;
    bool of_source = cache->group == SOURCE_GROUP;
    GpuCache *own = &shard->caches[index];
    *own = (GpuCache){held_page_bytes(shard, cache->group),
                      type,
                      (uint32_t)cache->heads,
                      (uint32_t)cache->key_size,
                      (uint32_t)cache->value_size,
                      run_bytes(type, cache->key_size),
                      run_bytes(type, cache->value_size),
                      .latent = cache->latent,
                      of_source ? 0 : (uint32_t)cache->group,
                      of_source ? 1 : (uint32_t)shard->plan->n_cache_groups,
                      of_source,
                      (uint32_t)cache->block_size,
                      (uint32_t)cache->block_start};
    own->entry_bytes = own->heads * (own->key_bytes + own->value_bytes);
    shard->has_caches = true;
    return refuse_size(shard, entry_floats(cache), STAGING_BYTES / PAGE_TOKENS / sizeof(float) / 2,
                       err);
}

static gander_status add_tensor(Shard *shard, const Op *op, gander_error *err)
{
    size_t first = op->slot.first, end = round_up(first + op->slot.count, SLOT_ALIGNMENT);
    shard->first_float =
        shard->first_float == shard->end_float ? first : min_size(shard->first_float, first);
    shard->end_float = max_size(shard->end_float, end);
    if (op_traits(op)->state != STATE_MATRIX)
        return GANDER_OK;
    return refuse_size(shard, max_size(op->recurrence.key_size, op->recurrence.value_size),
                       GPU_MAX_STATE_SIZE, err);
}

gander_status shard_init(Shard *shard, const bool *runs, gander_error *err)
{
    const Plan *plan = shard->plan;
    size_t widest = 0;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        widest = max_size(widest, entry_floats(cache));
    shard->entry = mem_alloc(widest, sizeof *shard->entry);
    shard->caches = mem_alloc(plan->n_caches, sizeof *shard->caches);
    if (!shard->entry || !shard->caches)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < plan->n_caches; i++)
        if (plan->caches[i].layer >= shard->first_layer && plan->caches[i].layer < shard->end_layer)
            TRY(add_cache(shard, i, err));
    for (size_t i = 0; i < plan->n_ops; i++) {
        const Op *op = &plan->ops[i];
        if (runs[i] && op_writes_slot(op) && op->slot.count)
            TRY(add_tensor(shard, op, err));
        if (runs[i] && op->out[0] == plan->logits)
            shard->n_logits = plan_width(plan, plan->logits);
    }
    return GANDER_OK;
}

void shard_free(Shard *shard)
{
    free(shard->caches);
    free(shard->entry);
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

static gander_status write_cache(const Shard *shard, size_t index, const uint8_t *page,
                                 gander_error *err)
{
    const GpuCache *own = &shard->caches[index];
    size_t size = entries_in_page(own) * own->entry_bytes;
    float *keys = shard->entry, *values = keys + (size_t)own->heads * own->key_size;
    uint8_t *run;
    TRY(gpu_stage(shard->gpu, mirror_of(shard, page)->buffer->address + own->offset, size, &run,
                  err));
    memset(run, 0, size);
    for (size_t i = 0; i < entries_in_page(own); i++) {
        shard->host->backend->read_entry(shard->host, &shard->plan->caches[index], page, i, keys,
                                         values);
        for (size_t head = 0; head < own->heads; head++, run += own->key_bytes)
            encode_run(own->type, run, keys + head * own->key_size, own->key_size);
        for (size_t head = 0; head < own->heads; head++, run += own->value_bytes)
            encode_run(own->type, run, values + head * own->value_size, own->value_size);
    }
    return GANDER_OK;
}

gander_status mirror_read_cache(const Shard *shard, size_t index, uint8_t *page, gander_error *err)
{
    const GpuCache *own = &shard->caches[index];
    float *keys = shard->entry, *values = keys + (size_t)own->heads * own->key_size;
    const uint8_t *run;
    TRY(gpu_view(shard->gpu, mirror_of(shard, page)->buffer->address + own->offset,
                 entries_in_page(own) * own->entry_bytes, &run, err));
    for (size_t i = 0; i < entries_in_page(own); i++) {
        for (size_t head = 0; head < own->heads; head++, run += own->key_bytes)
            decode_run(own->type, keys + head * own->key_size, run, own->key_size);
        for (size_t head = 0; head < own->heads; head++, run += own->value_bytes)
            decode_run(own->type, values + head * own->value_size, run, own->value_size);
        shard->host->backend->write_entry(shard->host, &shard->plan->caches[index], page, i, keys,
                                          values);
    }
    return GANDER_OK;
}

gander_status mirror_read_floats(const Shard *shard, float *slot, size_t first, size_t count,
                                 gander_error *err)
{
    return gpu_read(shard->gpu, slot + first, slot_address(shard, slot) + first * sizeof *slot,
                    count * sizeof *slot, err);
}

static bool is_slot(const void *block)
{
    return block_header(block)->group == SLOT_BLOCK;
}

static uint64_t held_bytes(const Shard *shard, const void *block)
{
    return is_slot(block) ? (shard->end_float - shard->first_float) * sizeof(float)
                          : held_page_bytes(shard, block_header(block)->group);
}

gander_status mirror_reserve(const Shard *shard, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(shard, block);
    if (mirror->buffer)
        return GANDER_OK;
    uint64_t bytes =
        held_bytes(shard, block) + (is_slot(block) ? shard->n_logits * sizeof(float) : 0);
    if (bytes == 0 && !is_slot(block)) /* Other devices have all of its caches. */
        return GANDER_OK;
    return gpu_allocate_block(shard->gpu, bytes, &mirror->buffer, err);
}

gander_status mirror_push(const Shard *shard, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(shard, block);
    if (mirror->freshness >= MIRROR_SAME)
        return GANDER_OK;
    TRY(mirror_reserve(shard, block, err));
    if (!mirror->buffer)
        return GANDER_OK;
    GpuAddress address = mirror->buffer->address;
    if (mirror->freshness == MIRROR_BLANK)
        TRY(gpu_copy(shard->gpu, address, 0, held_bytes(shard, block), err));
    else if (is_slot(block))
        TRY(gpu_write(shard->gpu, address, (float *)block + shard->first_float,
                      held_bytes(shard, block), err));
    else
        for (size_t i = 0; i < shard->plan->n_caches; i++)
            if (holds_cache(shard, i, block_header(block)->group))
                TRY(write_cache(shard, i, block, err));
    mirror->freshness = MIRROR_SAME;
    return GANDER_OK;
}

gander_status mirror_fetch(const Shard *shard, void *block, gander_error *err)
{
    Mirror *mirror = mirror_of(shard, block);
    if (mirror->freshness != MIRROR_NEWER)
        return GANDER_OK;
    if (is_slot(block))
        TRY(mirror_read_floats(shard, block, shard->first_float,
                               shard->end_float - shard->first_float, err));
    for (size_t i = 0; i < shard->plan->n_caches; i++)
        if (holds_cache(shard, i, block_header(block)->group))
            TRY(mirror_read_cache(shard, i, block, err));
    mirror->freshness = MIRROR_SAME;
    return GANDER_OK;
}

gander_status mirror_evict(const Shard *shard, void *block, gander_error *err)
{
    TRY(mirror_fetch(shard, block, err));
    Mirror *mirror = mirror_of(shard, block);
    gpu_release(shard->gpu, mirror->buffer);
    *mirror =
        (Mirror){.freshness = mirror->freshness == MIRROR_BLANK ? MIRROR_BLANK : MIRROR_STALE};
    return GANDER_OK;
}

gander_status mirror_copy(const Shard *shard, void *to, void *from, gander_error *err)
{
    TRY(mirror_push(shard, from, err));
    TRY(mirror_reserve(shard, to, err));
    TRY(gpu_copy(shard->gpu, mirror_of(shard, to)->buffer->address,
                 mirror_of(shard, from)->buffer->address, held_bytes(shard, from), err));
    mirror_of(shard, to)->freshness = MIRROR_NEWER;
    return gpu_flush(shard->gpu, err);
}
