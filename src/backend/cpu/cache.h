/* How the CPU lays out a page of the KV cache.
 *
 * Most pages are panels, so that both of attention's products are the matmul kernel's. Each head
 * has its keys, with positions for rows, and then its values, with channels for rows. A latent
 * cache has only the second kind, and its channels are the latent and then the rotated key.
 *
 * Panels spread an entry over many cache lines, which it shares with its neighbours. So where a
 * reader gathers single entries, each head has one whole entry after another: a key, and then its
 * value. Each of those is a run of panel columns, of 32 channels apiece. */
#ifndef BACKEND_CPU_CACHE_H
#define BACKEND_CPU_CACHE_H

#include "backend/cpu/kernels.h"

/* Of the values. In 8 bits, each position has a scale for every 32 channels. */
static inline PanelFormat cache_format(const Device *device)
{
    return device->cache_type == TYPE_Q8_0 ? PANEL_SCALED_BYTES : panel_format(device->cache_type);
}

/* Keys in 8 bits are whole blocks of Q8_0, and meet quantised queries. */
static inline PanelFormat key_format(PanelFormat format)
{
    return format == PANEL_SCALED_BYTES ? PANEL_Q8_0 : format;
}

static inline size_t key_columns(PanelFormat format, size_t key_size)
{
    return format == PANEL_SCALED_BYTES ? round_up(key_size, QUANT_BLOCK) : key_size;
}

static inline size_t key_panels_bytes(PanelFormat format, size_t key_size)
{
    return PAGE_TOKENS / PANEL_ROWS *
           panel_bytes(key_format(format), key_columns(format, key_size));
}

static inline size_t value_panels_bytes(PanelFormat format, size_t channels)
{
    return divide_up(channels, PANEL_ROWS) * panel_bytes(format, PAGE_TOKENS);
}

/* A block cache is gathered too, since a page of it has too few entries to fill a panel. */
static inline bool is_gathered(const Cache *cache)
{
    return cache->sparse || cache->block_size;
}

/* Of one key or value that is gathered. */
static inline size_t gathered_bytes(PanelFormat format, size_t channels)
{
    return panel_bytes(format, divide_up(channels, PANEL_ROWS));
}

static inline size_t gathered_entry_bytes(PanelFormat format, const Cache *cache)
{
    return gathered_bytes(format, cache->key_size) + gathered_bytes(format, cache->value_size);
}

static inline size_t cache_head_bytes(PanelFormat format, const Cache *cache)
{
    if (cache->latent)
        return value_panels_bytes(format, cache->key_size + cache->value_size);
    if (is_gathered(cache))
        return divide_up(PAGE_TOKENS, max_size(cache->block_size, 1)) *
               gathered_entry_bytes(format, cache);
    return key_panels_bytes(format, cache->key_size) +
           value_panels_bytes(format, cache->value_size);
}

/* The Backend's functions. */
size_t cache_page_bytes(const Device *device, const Cache *cache);
void cache_read_entry(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                      float *keys, float *values);
void cache_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                       const float *keys, const float *values);

#endif
