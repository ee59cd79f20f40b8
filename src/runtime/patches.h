/* The rows that a vision tower takes for an image: each patch's pixels, its learned position, and
 * its rotation. The patches of one token come together, row by row. */
#ifndef RUNTIME_PATCHES_H
#define RUNTIME_PATCHES_H

#include "models/qwen_tower.h"
#include "runtime/image.h"

typedef struct Patches {
    const gander_image_info *image;
    const Patching *patching;
    size_t rows, columns; /* Of patches. */
    float *table;         /* The learned positions, as floats. */
    float *turns;         /* [the longer side][cos, sin][a quarter of a head] */
} Patches;

/* The image must outlive them. Even after a failure, the caller closes them. */
gander_status patches_open(Patches *patches, const gander_image *image, gander_error *err);
void patches_close(Patches *patches);

/* Writes the rows of PORT_PIXELS, PORT_PLACES or PORT_ANGLES for some patches. */
void patches_fill(const Patches *patches, const char *port, size_t first, size_t count, float *out);

#endif
