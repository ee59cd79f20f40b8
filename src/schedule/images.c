#include "schedule/images.h"

#include "base/machine.h"

static PlaceRange images_ahead(const Request *r, size_t n_tokens)
{
    return places_within(r->sequence.places, r->sequence.count, r->n_fed,
                         r->n_fed + min_size(n_tokens, r->tokens.count));
}

/* The first of the images in the next `n_tokens` that lacks its embeddings, or SIZE_MAX. */
static size_t first_unencoded(const Request *r, size_t n_tokens)
{
    PlaceRange ahead = images_ahead(r, n_tokens);
    for (size_t i = ahead.first; i < ahead.first + ahead.count; i++)
        if (!r->encoded[i])
            return i;
    return SIZE_MAX;
}

/* A reply may hold the image token as a plain one, so an input that has images ends with the
 * prompt.
 */
size_t tokens_with_embeddings(const Request *r, size_t most)
{
    if (r->sequence.count && r->n_fed < r->usage.prompt_tokens)
        most = min_size(most, r->usage.prompt_tokens - r->n_fed);
    size_t index = first_unencoded(r, most);
    return index == SIZE_MAX ? most
                             : max_size(r->sequence.places[index].position, r->n_fed) - r->n_fed;
}

void add_input_images(const Request *r, gander_input *input)
{
    PlaceRange ahead = images_ahead(r, input->n_tokens);
    input->images = ahead.count ? (const gander_image *const *)r->encoded + ahead.first : NULL;
    input->n_images = ahead.count;
}

/* Requests in lockstep must all begin in one step, so they need all of their images at once. Others
 * hold only those of their next chunk. */
static size_t reach_of(const Running *running, const Request *r)
{
    return r->given.lockstep ? SIZE_MAX : running->model->info.chunk;
}

/* The image that the request needs the tower for next, or SIZE_MAX. */
static size_t next_to_encode(Running *running, Request *r)
{
    if (!r->sequence.count || !r->state || r->phase == PHASE_WAITING || r->phase == PHASE_DONE ||
        atomic_load(&r->cancelled))
        return SIZE_MAX;
    PlaceRange ahead = images_ahead(r, reach_of(running, r));
    for (size_t i = 0; i < r->sequence.count; i++) {
        const gander_image *image = r->given.images[i];
        if (i < ahead.first || i >= ahead.first + ahead.count) {
            gander_image_free(r->encoded[i]);
            r->encoded[i] = NULL;
        } else if (!r->encoded[i]) {
            r->encoded[i] = image->info.embeddings
                                ? gander_image_hold(image)
                                : image_cache_find(&running->image_cache, r->salt, image);
        }
    }
    return first_unencoded(r, reach_of(running, r));
}

static void stop_encoding(Running *running)
{
    encoding_free(running->encoding);
    running->encoding = NULL;
    running->encoding_for = 0;
}

void stop_encoding_for(Running *running, const Request *r)
{
    if (running->encoding_for == r->id)
        stop_encoding(running);
}

typedef struct Turn {
    Request *request; /* NULL if nobody needs the tower. */
    size_t image;
    bool must_finish; /* A request in lockstep waits for it. */
} Turn;

/* The tower stays with the image that it has begun, and otherwise serves the oldest request. */
static Turn choose_turn(Running *running)
{
    Turn turn = {0};
    for (size_t i = 0; i < running->count; i++) {
        Request *r = running->requests[i];
        size_t image = next_to_encode(running, r);
        if (image == SIZE_MAX)
            continue;
        if (!turn.request || r->id == running->encoding_for)
            turn = (Turn){r, image, turn.must_finish};
        turn.must_finish |= r->given.lockstep;
    }
    return turn;
}

static gander_status encode_chunk(Running *running, Request *r, size_t index)
{
    const gander_image *image = r->given.images[index];
    if (running->encoding_for != r->id || encoding_image(running->encoding) != image) {
        stop_encoding(running);
        TRY(encoding_begin(image, image->tower->info.chunk, NULL, &running->encoding, &r->error));
        running->encoding_for = r->id;
        running_fit_cache(running);
    }
    TRY(encoding_advance(running->encoding, &r->encoded[index], &r->error));
    if (!r->encoded[index])
        return GANDER_OK;
    stop_encoding(running);
    r->usage.encoded_images++;
    r->totals->encoded_images++;
    if (!running->options->no_cache)
        image_cache_keep(&running->image_cache, r->salt, r->encoded[index]);
    running_recount(running, r);
    running_fit_cache(running);
    return GANDER_OK;
}

void encode_images(Running *running, double seconds)
{
    Turn turn = choose_turn(running);
    for (double deadline = seconds_now() + seconds; turn.request;) {
        Request *r = turn.request;
        r->totals->steps++;
        if (!request_check(r, encode_chunk(running, r, turn.image)))
            stop_encoding(running);
        else if (r->phase == PHASE_PREFILL) /* It lets the listener cancel. */
            request_notify(r, GANDER_EVENT_PROGRESS, NULL);
        turn = choose_turn(running);
        if (!turn.must_finish && seconds_now() >= deadline)
            return;
    }
}
