/* Reads and writes the entries of a page of the KV cache, which cache.h describes. */
#include "backend/cpu/cache.h"

#include "quant/half.h"

#include <string.h>

size_t cache_page_bytes(const Device *device, const Cache *cache)
{
    return round_up(cache->heads * cache_head_bytes(cache_format(device), cache), CACHE_LINE);
}

/* Up to 32 numbers of an entry: a column of a panel of values, or part of a row of keys. */
typedef struct Run {
    const Kernels *kernels;
    PanelFormat format;
    uint8_t *start;    /* Of the column, or of the columns that hold the row. */
    size_t lane, step; /* In numbers: of the first, and between two. */
    size_t count;
} Run;

static uint8_t *key_quad(const Run *run, size_t quad)
{
    return run->start + PANEL_ROWS * sizeof(uint16_t) + quad * QUAD_BYTES + run->lane * QUAD;
}

/* `numbers` is padded with zeros. */
static void write_run(const Run *run, const float numbers[PANEL_ROWS])
{
    uint16_t halves[PANEL_ROWS];
    ActivationBlock block;
    if (run->format == PANEL_F32) {
        for (size_t i = 0; i < run->count; i++)
            ((float *)run->start)[run->lane + i * run->step] = numbers[i];
    } else if (run->format == PANEL_F16) {
        run->kernels->to_f16(halves, numbers, PANEL_ROWS);
        for (size_t i = 0; i < run->count; i++)
            ((uint16_t *)run->start)[run->lane + i * run->step] = halves[i];
    } else if (run->format == PANEL_SCALED_BYTES) {
        run->kernels->quantize_entry(&block, numbers, QUANT_BLOCK);
        /* Seven bits spare make each code times the scale exact, so that what is read from the
         * cache quantises to the same block again. */
        block.scale = float_from_bits(float_to_bits(block.scale) & ~0x7fu);
        memcpy(run->start, block.codes, sizeof block.codes);
        memcpy(run->start + sizeof block.codes, &block.scale, sizeof block.scale);
    } else {
        run->kernels->quantize_entry(&block, numbers, QUANT_BLOCK);
        run->kernels->to_f16((uint16_t *)run->start + run->lane, &block.scale, 1);
        for (size_t quad = 0; quad < BLOCK_QUADS; quad++)
            memcpy(key_quad(run, quad), block.codes + quad * QUAD, QUAD);
    }
}

static void read_run(const Run *run, float numbers[PANEL_ROWS])
{
    const float *floats = (const float *)run->start;
    const uint16_t *halves = (const uint16_t *)run->start;
    for (size_t i = 0; i < run->count; i++) {
        if (run->format == PANEL_F32)
            numbers[i] = floats[run->lane + i * run->step];
        else if (run->format == PANEL_F16)
            numbers[i] = f16_to_float(halves[run->lane + i * run->step]);
        else if (run->format == PANEL_SCALED_BYTES)
            numbers[i] = (float)(int8_t)run->start[i] * floats[PANEL_ROWS / sizeof(float)];
        else
            numbers[i] =
                (float)(int8_t)key_quad(run, i / QUAD)[i % QUAD] * f16_to_float(halves[run->lane]);
    }
}

/* A head's key or value. A latent cache's channels go on from `first` into `rest`. */
typedef struct Numbers {
    float *first, *rest;
    size_t n_first, count;
} Numbers;

/* Moves those from index `at` on. */
static void transfer_run(Run run, Numbers x, size_t at, bool writes)
{
    float numbers[PANEL_ROWS] = {0};
    run.count = min_size(PANEL_ROWS, x.count - at);
    size_t own = min_size(run.count, x.n_first - min_size(at, x.n_first));
    float *first = own ? x.first + at : x.first,
          *rest = own < run.count ? x.rest + (at + own - x.n_first) : x.first;
    if (writes) {
        memcpy(numbers, first, own * sizeof *numbers);
        memcpy(numbers + own, rest, (run.count - own) * sizeof *numbers);
        write_run(&run, numbers);
    } else {
        read_run(&run, numbers);
        memcpy(first, numbers, own * sizeof *numbers);
        memcpy(rest, numbers + own, (run.count - own) * sizeof *numbers);
    }
}

static void transfer_key(const Device *device, uint8_t *panels, size_t index, Numbers x,
                         bool writes)
{
    PanelFormat format = key_format(cache_format(device));
    panels += index / PANEL_ROWS * panel_bytes(format, key_columns(cache_format(device), x.count));
    for (size_t at = 0; at < x.count; at += PANEL_ROWS)
        transfer_run((Run){device->own, format, panels + panel_bytes(format, at),
                           index % PANEL_ROWS, PANEL_ROWS},
                     x, at, writes);
}

static void transfer_channels(const Device *device, uint8_t *panels, size_t index, Numbers x,
                              bool writes)
{
    PanelFormat format = cache_format(device);
    for (size_t at = 0; at < x.count; at += PANEL_ROWS)
        transfer_run((Run){device->own, format,
                           panels + panel_bytes(format, at / PANEL_ROWS * PAGE_TOKENS + index), 0,
                           1},
                     x, at, writes);
}

/* Kernels read whole columns, so the last is written with its padding. */
static void transfer_gathered(const Device *device, uint8_t *column, Numbers x, bool writes)
{
    PanelFormat format = cache_format(device);
    for (size_t at = 0; at < x.count; at += PANEL_ROWS, column += panel_bytes(format, 1)) {
        if (writes && x.count - at < PANEL_ROWS)
            memset(column, 0, panel_bytes(format, 1));
        transfer_run((Run){device->own, format, column, 0, 1}, x, at, writes);
    }
}

static void transfer_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                           float *keys, float *values, bool writes)
{
    size_t key_size = cache->key_size, value_size = cache->value_size;
    page += cache->offset;
    if (cache->latent) {
        transfer_channels(device, page, index,
                          (Numbers){keys, values, key_size, key_size + value_size}, writes);
        return;
    }
    PanelFormat format = cache_format(device);
    for (size_t head = 0; head < cache->heads; head++, page += cache_head_bytes(format, cache)) {
        Numbers key = {keys + head * key_size, NULL, key_size, key_size};
        Numbers value = {value_size ? values + head * value_size : NULL, NULL, value_size,
                         value_size};
        if (is_gathered(cache)) {
            uint8_t *entry = page + index * gathered_entry_bytes(format, cache);
            transfer_gathered(device, entry, key, writes);
            transfer_gathered(device, entry + gathered_bytes(format, key_size), value, writes);
        } else {
            transfer_key(device, page, index, key, writes);
            transfer_channels(device, page + key_panels_bytes(format, key_size), index, value,
                              writes);
        }
    }
}

void cache_read_entry(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                      float *keys, float *values)
{
    transfer_entry(device, cache, (uint8_t *)page, index, keys, values, false);
}

void cache_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                       const float *keys, const float *values)
{
    transfer_entry(device, cache, page, index, (float *)keys, (float *)values, true);
}
