/* A model on GPUs, or on several devices. The runtime sees one Backend, which passes each op to the
 * device that has its layer, and has the CPU's layouts for whatever lies in host memory. */
#ifndef BACKEND_GPU_SPREAD_H
#define BACKEND_GPU_SPREAD_H

#include "backend/backend.h"
#include "gander/device.h"

/* Loading calls these in order. The first leaves `device`, which device_open() made, as it is where
 * the options name only that one. Otherwise it sets device->spread, even if it fails. */
gander_status spread_open(const gander_model_options *options, Device *device, gander_error *err);
gander_status spread_divide(Spread *spread, size_t n_layers, gander_error *err);

/* What a weight is for, which decides where it goes. */
typedef struct Site {
    size_t layer;
    bool embeds, is_head, is_routed;
} Site;

gander_status spread_place(Spread *spread, Weight *weight, Site site, gander_error *err);
bool spread_has_copy(const Weight *weight);
gander_status spread_hold(Spread *spread, const Plan *plan, gander_error *err);
gander_status spread_allocate(Spread *spread, gander_error *err);
/* Once the matrices are stored and the vectors read. It also reports what store_rows() could not.
 */
gander_status spread_finish(Spread *spread, gander_error *err);
void spread_free(Spread *spread);

/* Fills each GPU's copy of a stack from its first `n_rows`. */
gander_status spread_repeat_rows(Spread *spread, const Weight *stack, size_t n_rows,
                                 gander_error *err);

const char *spread_name(const Spread *spread);
const char *spread_placement(const Spread *spread); /* A line for each device. */
bool spread_uses_host(const Spread *spread);
bool spread_prefills_apart(const Spread *spread);
void spread_count(const Spread *spread, gander_counts *counts);
gander_status spread_check(const Spread *spread, gander_error *err); /* Fails once a GPU is lost. */

/* Backend.measure() is the host's. These are for the first device that decodes, or reads prompts.
 */
bool spread_starts_on_gpu(const Spread *spread, bool prefills);
gander_status spread_measure(const Spread *spread, bool prefills, gander_limits *limits,
                             gander_error *err);

/* Slots and pages; see holding.h. A new block is all zeros. */
bool spread_attach(const Spread *spread, void *block);
void spread_detach(const Spread *spread, void *block);
gander_status spread_reserve(const Spread *spread, bool prefills, BlockKind kind, void *block,
                             gander_error *err);

/* Brings the host's memory up to date. After the host has changed it, the GPUs must be told. */
gander_status spread_fetch(const Spread *spread, BlockKind kind, void *block, gander_error *err);
void spread_changed(const Spread *spread, void *block, bool to_zeros);

/* Fetches a block, and gives its device memory back. A slot's logits must have been fetched. */
gander_status spread_evict(const Spread *spread, BlockKind kind, void *block, gander_error *err);

/* Copies the logits that a step left with `slot`, unless that has been done. */
gander_status spread_fetch_logits(const Spread *spread, float *slot, float *logits,
                                  gander_error *err);
void spread_forget_logits(const Spread *spread, float *slot);

void draw_release(Draw *draw);

#endif
