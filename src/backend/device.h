/* What the runtime asks of a model's Device, besides running plans on it.
 *
 * One Device may stand for several GPUs and the host. How the model is placed on them is known only
 * to placement.c, which implements this file. For the host alone, most of it does nothing. */
#ifndef BACKEND_DEVICE_H
#define BACKEND_DEVICE_H

#include "backend/backend.h"
#include "gander/device.h"

#include <stdatomic.h>

/* ---- Loading a model, which calls these in order ---- */

/* Completes what device_open() made, by opening any GPUs. Even after a failure, the caller passes
 * the device to device_close(). */
gander_status device_start(Device *device, const gander_model_options *options, size_t n_layers,
                           gander_error *err);

typedef struct WeightUse {
    size_t layer;
    bool embeds, is_head, is_routed;
} WeightUse;

/* Decides which devices hold the weight, and sets its `device_only` and `has_replica`. */
gander_status device_add_weight(const Device *device, Weight *weight, WeightUse use,
                                gander_error *err);

/* `plan` has no hooks, has been through device_place_caches(), and outlives the device. */
gander_status device_add_plan(const Device *device, const Plan *plan, gander_error *err);

/* Between these two, the caller reads the vectors and passes the matrices to Backend.store_rows().
 * The second also reports any failure of that. */
gander_status device_begin_weights(const Device *device, gander_error *err);
gander_status device_end_weights(const Device *device, gander_error *err);

void device_close(Device *device);

/* Fills a stack that is `device_only` with copies of its first `n_rows`. */
gander_status device_repeat_rows(const Device *device, const Weight *stack, size_t n_rows,
                                 gander_error *err);

/* ---- Reports ---- */

/* Sets the `device`, `isa` and `placement` of `info`. */
void device_describe(const Device *device, gander_model_info *info);
void device_count(const Device *device, gander_counts *counts);
gander_status device_check(const Device *device, gander_error *err); /* Fails once a GPU is lost. */

/* Measures the best that it can do for a model whose matrices are mostly of `type`. `weights` are
 * the model's `size` bytes in host memory, or NULL if a model of that size was only described. */
gander_status device_measure(const Device *device, DataType type, const void *weights, size_t size,
                             gander_limits *limits, gander_error *err);

/* ---- A sequence's memory ----
 *
 * A block is a slot or a page. It always has host memory, but a device with its own memory may have
 * newer contents. So the host fetches a block before it reads or partly writes it, and says when it
 * has changed one. */

#define SLOT_BLOCK (SOURCE_GROUP - 1) /* The `group` of a block that is a slot. */

/* It lies in the cache line before each block. */
typedef struct BlockHeader {
    size_t group, bytes;
    struct Slab *slab;      /* Where its memory is from, if from one. */
    struct Mirror *mirrors; /* One for each GPU. */
    atomic_size_t holders;  /* The states that share a page. */
    atomic_size_t counters; /* The holders that a prefix cache has counted. */
    _Atomic uint64_t visit; /* The latest call of state_visit_pages() that counted the page. */
} BlockHeader;

static inline BlockHeader *block_header(const void *block)
{
    return (BlockHeader *)((const uint8_t *)block - CACHE_LINE);
}

/* Makes a page of one of the plan's groups, or a slot. It is all zeros, and has one holder. Returns
 * NULL when out of memory. */
void *block_create(const Device *device, const Plan *plan, size_t group);
void block_free(const Device *device, void *block);

/* Gets the device memory that a step will need for the block. */
gander_status block_reserve(const Device *device, void *block, bool prefills, gander_error *err);
gander_status block_fetch(const Device *device, void *block, gander_error *err);
void block_changed(const Device *device, void *block, bool to_zeros);

/* Fetches a block, and gives its device memory back. A slot's logits must have been fetched. */
gander_status block_evict(const Device *device, void *block, gander_error *err);

/* For a device that holds_whole_slots: copies one slot to another, without the host. */
gander_status slot_copy_on_devices(const Device *device, float *to, float *from, gander_error *err);

/* Copies the logits that a step left with `slot`, if it did and they have not been copied. */
gander_status slot_fetch_logits(const Device *device, float *slot, float *logits,
                                gander_error *err);
void slot_forget_logits(const Device *device, float *slot);

/* Gives back the device memory that a sampler's tables took. */
void device_sampler_release(DeviceSampler *sampler);

#endif
