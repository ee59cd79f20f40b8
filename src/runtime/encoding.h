/* An image on its way through the vision tower.
 *
 * The tower's plan has a pass for each layer, and each pass takes the patches a chunk at a time. So
 * the caller can do other work between the chunks, and memory is linear in the patches: each has
 * its residual, its query, and keys and values for two layers. */
#ifndef RUNTIME_ENCODING_H
#define RUNTIME_ENCODING_H

#include "hooks/hooks.h"
#include "runtime/image.h"

typedef struct Encoding Encoding;

/* The image has pixels, and the encoding holds it. `hooks` are the tower's, or NULL. They must
 * outlive the encoding, and not change meanwhile. */
gander_status encoding_begin(const gander_image *image, size_t chunk, Hooks *hooks, Encoding **out,
                             gander_error *err);
void encoding_free(Encoding *encoding);

/* Runs one chunk. After the last, *out is the encoded image, and until then it is NULL. After that
 * or a failure, the encoding can only be freed. */
gander_status encoding_advance(Encoding *encoding, gander_image **out, gander_error *err);

/* All of the above at once. `progress` may be NULL. */
gander_status encode_image(const gander_image *image, size_t chunk, Hooks *hooks,
                           const gander_progress *progress, gander_image **out, gander_error *err);

const gander_image *encoding_image(const Encoding *encoding);
uint64_t encoding_bytes(const Encoding *encoding); /* The memory that it holds. */

#endif
