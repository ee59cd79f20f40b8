/* Finding a model's vision tower. Its file is checked as the model loads, and then only kept open,
 * so that it takes no memory until the first image. */
#ifndef RUNTIME_TOWER_SOURCE_H
#define RUNTIME_TOWER_SOURCE_H

#include "base/thread.h"
#include "gander/model.h"
#include "image/picture.h"
#include "models/architecture.h"

/* The tokens that stand for an image, and that go before and after it. */
typedef struct ImageTokens {
    int32_t image, start, end;
} ImageTokens;

typedef struct TowerSource {
    Checkpoint *file;     /* NULL if there is no tower. */
    bool is_own;          /* It is the model's own checkpoint, and not a file beside that. */
    gander_error missing; /* Why there is none. */
    bool is_unfit;        /* That is because the one that was found cannot be used. */
    ImageTokens tokens;
    Scaling scaling;
    uint64_t settings_hash;       /* As it was checked. Loading reads the processor's file again. */
    gander_model_options options; /* For loading it. Their texts are in `arena`. */
    Arena arena;

    Mutex lock; /* It guards the next field. */
    gander_model *loaded;
} TowerSource;

gander_status check_image_options(const gander_model_options *options, gander_error *err);

/* Looks in the file that the options name, or else in the network's own checkpoint, or else beside
 * that. Only the first of these can make it fail, since text needs no tower. The network's
 * checkpoint is of use only if it `can_stay_open`. Even after a failure, the caller frees *out. */
gander_status tower_source_find(const Network *network, const gander_model_options *options,
                                bool can_stay_open, TowerSource **out, gander_error *err);

/* It leaves `loaded`, and a file that `is_own`, to the caller. */
void tower_source_free(TowerSource *source);

#endif
