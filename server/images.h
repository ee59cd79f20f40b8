/* What the server adds to a turn's handling of images: bounds on their memory, and comparing them
 * with those of an uploaded state. */
#ifndef SERVER_IMAGES_H
#define SERVER_IMAGES_H

#include "gander/turn.h"
#include "http/exchange.h"

typedef struct ImageLoader {
    Exchange *exchange;
    double began; /* When the request began to load its images. */
} ImageLoader;

/* A turn's `load_image`, whose `user` is an ImageLoader. It charges the exchange for the pixels. */
gander_status load_request_image(void *loader, const void *bytes, size_t size, gander_image **out,
                                 gander_error *err);

/* An error may quote why the model takes no images. If that has a path, this logs it instead. */
void hide_tower_path(const gander_model *model, gander_error *err);

/* Whether the prompt's first images are the state's. All images have the same token. */
bool has_images_of(const gander_turn_prompt *prompt, const gander_state *state);

#endif
