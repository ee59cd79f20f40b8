#include "runtime/sequence_images.h"

#include "base/random.h"
#include "runtime/image.h"

void sequence_images_free(SequenceImages *images)
{
    free(images->places);
    free(images->keys);
    *images = (SequenceImages){0};
}

size_t places_before(const gander_image_place *places, size_t count, size_t position)
{
    while (count > 0 && places[count - 1].position >= position)
        count--;
    return count;
}

PlaceRange places_within(const gander_image_place *places, size_t count, size_t first, size_t end)
{
    size_t from = places_before(places, count, first);
    from -= from > 0 && first < end && place_end(&places[from - 1]) > first;
    return (PlaceRange){from, places_before(places, count, end) - from};
}

bool same_images_before(const SequenceImages *a, const SequenceImages *b, size_t position)
{
    size_t count = places_before(a->places, a->count, position);
    bool are_same = count == places_before(b->places, b->count, position);
    for (size_t i = 0; are_same && i < count; i++)
        are_same = a->places[i].position == b->places[i].position &&
                   hashes_equal(a->places[i].hash, b->places[i].hash);
    return are_same;
}

const gander_image_place *unfinished_image(const SequenceImages *images, size_t length)
{
    size_t count = places_before(images->places, images->count, length);
    return count && place_end(&images->places[count - 1]) > length ? &images->places[count - 1]
                                                                   : NULL;
}

static size_t next_image_token(const gander_model *model, const gander_input *input, size_t from)
{
    while (from < input->n_tokens && input->tokens[from] != model->info.image_token)
        from++;
    return from;
}

gander_status place_images(const gander_model *model, const SequenceImages *before, size_t length,
                           const gander_input *input, gander_image_place *out, gander_error *err)
{
    TRY(check_image_list(model, input->images, input->n_images, err));
    const gander_image_place *open = input->n_tokens ? unfinished_image(before, length) : NULL;
    if (open && !(input->n_images && hashes_equal(open->hash, input->images[0]->info.hash)))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the state ends within an image; give that image with the rest of its tokens, "
                    "or go back to token %zu",
                    open->position);
    size_t at = 0;
    for (size_t i = 0; i < input->n_images; i++, open = NULL) {
        const gander_image_info *image = &input->images[i]->info;
        at = open ? 0 : next_image_token(model, input, at);
        out[i] =
            (gander_image_place){open ? open->position : length + at, image->rows, image->columns};
        memcpy(out[i].hash, image->hash, sizeof image->hash);
        size_t first = at, end = min_size(place_end(&out[i]) - length, input->n_tokens);
        while (at < end && input->tokens[at] == model->info.image_token)
            at++;
        if (at < end || at == first)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "image %zu takes %zu image tokens, but has %zu; see gander_image_expand()",
                        i + 1, image->n_tokens, length + at - out[i].position);
    }
    if (input->n_images && next_image_token(model, input, at) < input->n_tokens)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "there are image tokens left after image %zu, which is the last; see "
                    "gander_image_expand()",
                    input->n_images);
    return GANDER_OK;
}

static void write_keys(const gander_image_place *place, size_t first, size_t end, int32_t *keys)
{
    uint64_t stream;
    memcpy(&stream, place->hash, sizeof stream);
    for (size_t at = max_size(place->position, first); at < min_size(place_end(place), end); at++)
        keys[at] = -1 - (int32_t)(nth_random(stream, at - place->position) & INT32_MAX);
}

bool sequence_images_extend(SequenceImages *images, const int32_t *earlier, size_t length,
                            const int32_t *tokens, size_t n_tokens,
                            const gander_image_place *places, size_t n_places)
{
    bool had_keys = images->keys;
    if (!had_keys && !n_places)
        return true;
    size_t kept = places_before(images->places, images->count,
                                n_places ? min_size(places->position, length) : length);
    if (!RESERVE(images->places, images->capacity, kept + n_places) ||
        !RESERVE(images->keys, images->key_capacity, length + n_tokens))
        return false;
    if (!had_keys && length)
        memcpy(images->keys, earlier, length * sizeof *earlier);
    if (n_tokens)
        memcpy(images->keys + length, tokens, n_tokens * sizeof *tokens);
    images->count = kept;
    for (size_t i = 0; i < n_places; i++) {
        images->places[images->count++] = places[i];
        write_keys(&places[i], length, length + n_tokens, images->keys);
    }
    return true;
}
