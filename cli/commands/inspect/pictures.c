/* The images that the page draws attention over, with their pixels as the model was given them. */
#include "inspect.h"

enum { MOST_PIXELS = 1 << 20 }; /* Of all pictures together. They take 4 MiB of the page. */

/* Each pixel becomes the mean of a square of `factor` by `factor`. */
static int shrink(Arena *arena, Picture *picture, size_t factor)
{
    const gander_image_info *image = picture->image;
    picture->width = image->width / factor;
    picture->height = image->height / factor;
    uint8_t *out = picture->pixels = arena_alloc(arena, picture->width * picture->height, 3);
    if (!out)
        return out_of_memory();
    for (size_t y = 0; y < picture->height; y++)
        for (size_t i = 0; i < 3 * picture->width; i++) {
            const uint8_t *corner = image->pixels + 3 * factor * (y * image->width + i / 3) + i % 3;
            size_t total = 0;
            for (size_t at = 0; at < factor * factor; at++)
                total += corner[3 * (at / factor * image->width + at % factor)];
            *out++ = (uint8_t)(total / (factor * factor));
        }
    return 0;
}

int pictures_choose(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    Pictures *p = &inspection->pictures;
    size_t end = 0, area = 0;
    while (end < s->n_images && inspection->start + s->image_starts[end] < inspection->scope.end)
        end++;
    p->count = min_size(end, MOST_PICTURES);
    for (size_t i = 0; i < p->count; i++) {
        size_t index = end - p->count + i;
        const gander_image_info *image = gander_image_describe(s->images[index]);
        p->items[i] = (Picture){image, index, inspection->start + s->image_starts[index]};
        p->n_keys += image->n_tokens;
        area += image->width * image->height;
    }
    for (Picture *picture = p->items; picture < p->items + p->count; picture++) {
        size_t factor = 1, token_side = picture->image->width / picture->image->columns;
        while (area / (factor * factor) > MOST_PIXELS && token_side % (2 * factor) == 0)
            factor *= 2;
        CHECK(shrink(inspection->arguments->arena, picture, factor));
    }
    p->first_row = p->count ? scope_row(&inspection->scope, p->items[0].position) : 0;
    return 0;
}
