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

/* A reply may hold the image token as a plain one, so no input has both images and a reply. */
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

/* Takes the embeddings within the request's reach that exist already, and lets go of the others. */
static void gather_embeddings(Running *running, Request *r)
{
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
}

/* The image that the request needs the tower for next, or SIZE_MAX. */
static size_t next_to_encode(Running *running, Request *r)
{
    if (!r->sequence.count || !r->state || r->phase == PHASE_WAITING || r->phase == PHASE_DONE ||
        atomic_load(&r->cancelled))
        return SIZE_MAX;
    gather_embeddings(running, r);
    return first_unencoded(r, reach_of(running, r));
}

bool stop_encoding(Running *running)
{
    bool was_encoding = running->encoding;
    encoding_free(running->encoding);
    running->encoding = NULL;
    running->encoding_for = 0;
    return was_encoding;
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

static gander_status encode_chunk(Running *running, Request *r, size_t index, gander_error *err)
{
    const gander_image *image = r->given.images[index];
    if (running->encoding_for != r->id || encoding_image(running->encoding) != image) {
        stop_encoding(running);
        TRY(encoding_begin(image, image->tower->info.chunk, NULL, &running->encoding, err));
        running->encoding_for = r->id;
        running_fit_cache(running);
    }
    TRY(encoding_advance(running->encoding, &r->encoded[index], err));
    if (!r->encoded[index])
        return GANDER_OK;
    stop_encoding(running);
    r->n_tower_retries = 0;
    r->usage.encoded_images++;
    r->totals->encoded_images++;
    if (!running->options->no_cache)
        image_cache_keep(&running->image_cache, r->salt, r->encoded[index]);
    running_recount(running, r);
    running_fit_cache(running);
    return GANDER_OK;
}

/* An image that lacks memory starts again, once room has been made in the stages of run_inputs() in
 * step.c. Returns false if the newest request must wait. */
static bool take_turn(Running *running, Request *r, size_t index)
{
    const gander_model *tower = r->given.images[index]->tower;
    uint64_t refusals = device_refusals(tower);
    gander_error err;
    gander_status status = encode_chunk(running, r, index, &err);
    r->totals->steps++;
    if (status == GANDER_OK) {
        if (r->phase == PHASE_PREFILL) /* It lets the listener cancel. */
            request_notify(r, GANDER_EVENT_PROGRESS, NULL);
        return true;
    }
    stop_encoding(running);
    if (status != GANDER_ERROR_MEMORY || r->n_tower_retries == 2) {
        r->error = err;
        request_check(r, status);
    } else if (device_refusals(tower) == refusals) {
        r->n_tower_retries++;
        running_drop_caches(running);
    } else if (r->n_tower_retries == 0 || running->count == 1 || r->given.lockstep) {
        running_leave_devices(running, r->n_tower_retries++ > 0);
    } else {
        return false;
    }
    return true;
}

bool encode_images(Running *running, double seconds)
{
    double deadline = seconds_now() + seconds;
    for (Turn turn = choose_turn(running); turn.request;) {
        if (!take_turn(running, turn.request, turn.image))
            return false;
        turn = choose_turn(running);
        if (!turn.must_finish && seconds_now() >= deadline)
            break;
    }
    return true;
}
