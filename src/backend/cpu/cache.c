#include "backend/cpu/cache.h"

#include <string.h>

size_t cache_page_bytes(const Device *device, const Cache *cache)
{
    return cache->heads * cache_head_bytes(cache_format(device), cache);
}

/* Up to 32 numbers of an entry, `step` apart in the page. Exactly one of `from` and `to` is set. */
typedef struct Transfer {
    const Kernels *kernels;
    bool halves;
    uint8_t *page;
    const float *from;
    float *to;
} Transfer;

static void transfer_run(Transfer *t, size_t first, size_t step, size_t n)
{
    uint16_t halves[PANEL_ROWS], *stored_halves = (uint16_t *)t->page + first;
    float *stored = (float *)t->page + first;
    if (t->from && t->halves) {
        t->kernels->to_f16(halves, t->from, n);
        for (size_t i = 0; i < n; i++)
            stored_halves[i * step] = halves[i];
    } else if (t->from) {
        for (size_t i = 0; i < n; i++)
            stored[i * step] = t->from[i];
    } else if (t->halves) {
        for (size_t i = 0; i < n; i++)
            halves[i] = stored_halves[i * step];
        type_info(TYPE_F16)->decode(t->to, halves, n);
    } else {
        for (size_t i = 0; i < n; i++)
            t->to[i] = stored[i * step];
    }
    t->from = t->from ? t->from + n : NULL;
    t->to = t->to ? t->to + n : NULL;
}

/* `start` counts numbers, from the front of the cache's part of the page. */
static void transfer_key(Transfer *t, size_t start, size_t index, size_t size)
{
    start += index / PANEL_ROWS * PANEL_ROWS * size + index % PANEL_ROWS;
    for (size_t i = 0; i < size; i += PANEL_ROWS)
        transfer_run(t, start + i * PANEL_ROWS, PANEL_ROWS, min_size(PANEL_ROWS, size - i));
}

static void transfer_channels(Transfer *t, size_t start, size_t index, size_t first, size_t end)
{
    for (size_t n; first < end; first += n) {
        size_t panel = first / PANEL_ROWS, lane = first % PANEL_ROWS;
        n = min_size(PANEL_ROWS - lane, end - first);
        transfer_run(t, start + (panel * PAGE_TOKENS + index) * PANEL_ROWS + lane, 1, n);
    }
}

static void transfer_entry(const Cache *cache, size_t index, Transfer keys, Transfer values)
{
    if (cache->latent) {
        transfer_channels(&keys, 0, index, 0, cache->key_size);
        transfer_channels(&values, 0, index, cache->key_size, cache->key_size + cache->value_size);
        return;
    }
    size_t head_numbers = cache_head_bytes(PANEL_F32, cache) / sizeof(float);
    for (size_t head = 0; head < cache->heads; head++) {
        size_t start = head * head_numbers;
        transfer_key(&keys, start, index, cache->key_size);
        transfer_channels(&values, start + PAGE_TOKENS * cache->key_size, index, 0,
                          cache->value_size);
    }
}

void cache_read_entry(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                      float *keys, float *values)
{
    bool halves = cache_format(device) == PANEL_F16;
    uint8_t *own = (uint8_t *)page + cache->offset;
    transfer_entry(cache, index, (Transfer){device->own, halves, own, .to = keys},
                   (Transfer){device->own, halves, own, .to = values});
}

void cache_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                       const float *keys, const float *values)
{
    bool halves = cache_format(device) == PANEL_F16;
    uint8_t *own = page + cache->offset;
    transfer_entry(cache, index, (Transfer){device->own, halves, own, .from = keys},
                   (Transfer){device->own, halves, own, .from = values});
}
