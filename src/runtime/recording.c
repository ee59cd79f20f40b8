/* Gathering what hooks read into whole tensors. */
#include "base/pattern.h"
#include "hooks/names.h"
#include "runtime/runner.h"

#include <math.h>
#include <string.h>

typedef struct Take {
    gander_tensor tensor;
    const gander_point *point;
    const struct Reel *reel;
    size_t heads, cell;
} Take;

/* What one selection records. */
typedef struct Reel {
    const gander_recording *recording;
    gander_selection selection;
    size_t first, n_tokens; /* Of the recorded stretch, among the chosen positions. */
    uint64_t hook;
} Reel;

struct gander_recording {
    gander_runner *runner;
    gander_recording_options options;
    Reel *reels;
    Take *takes;        /* By point. */
    size_t *first_take; /* For each point, and for one more. */
    size_t n_takes, take_capacity;
    uint8_t *memory;
    size_t size;
    Arena arena;
};

static void copy_token(const Take *take, const gander_activation *seen, size_t token, size_t row)
{
    const gander_tensor *from = &seen->tensor;
    size_t cell = point_cell(take->point, from->shape[from->rank - 1]);
    bool heads_first = take->point->heads_first;
    for (size_t head = 0; head < take->heads; head++) {
        size_t at = heads_first ? head * seen->n_tokens + token : token * take->heads + head;
        size_t to = heads_first ? head * take->reel->n_tokens + row : row * take->heads + head;
        memcpy((float *)take->tensor.data + to * take->cell, (float *)from->data + at * cell,
               min_size(cell, take->cell) * sizeof(float));
    }
}

static bool record(void *user, const gander_activation *seen)
{
    const Reel *reel = user;
    const gander_recording *r = reel->recording;
    if (seen->input != r->options.input)
        return true;
    for (size_t i = r->first_take[seen->point]; i < r->first_take[seen->point + 1]; i++) {
        for (size_t token = 0; r->takes[i].reel == reel && token < seen->n_tokens; token++) {
            size_t row = indices_below(reel->selection.positions, seen->positions[token]);
            if (row >= reel->first && row - reel->first < reel->n_tokens)
                copy_token(&r->takes[i], seen, token, row - reel->first);
        }
    }
    return true;
}

static gander_status read_reel(gander_recording *r, size_t index, gander_error *err)
{
    const gander_recording_options *o = &r->options;
    const void *given = (const uint8_t *)o->selections + index * o->selections->size;
    Reel *reel = &r->reels[index];
    reel->recording = r;
    TRY(selection_read(&r->runner->model->plan, given, &reel->selection, err));
    gander_indices *positions = &reel->selection.positions;
    size_t *kept = arena_alloc(&r->arena, positions->count, sizeof *kept);
    if (!kept)
        return FAIL_MEMORY(err);
    if (positions->count)
        positions->items = memcpy(kept, positions->items, positions->count * sizeof *kept);
    reel->first = indices_below(*positions, o->position);
    reel->n_tokens = indices_below(*positions, plus(o->position, o->n_tokens)) - reel->first;
    return GANDER_OK;
}

static size_t bytes_of(const Take *take)
{
    return times(times(take->reel->n_tokens, take->heads), times(take->cell, sizeof(float)));
}

static gander_status add_take(gander_recording *r, size_t index, const Reel *reel,
                              gander_error *err)
{
    const gander_point *point = &r->runner->model->plan.points[index];
    Match match = selection_match(&r->runner->model->plan, &reel->selection, point);
    const char *name = match.name;
    for (size_t i = r->first_take[index]; name && i < r->n_takes; i++)
        name = r->takes[i].tensor.name == name ? NULL : name;
    if (!name)
        return GANDER_OK;
    if (!RESERVE(r->takes, r->take_capacity, r->n_takes + 1))
        return FAIL_MEMORY(err);
    size_t keys = plus(r->options.position, r->options.n_tokens);
    size_t heads = match.n_heads;
    Take *take = &r->takes[r->n_takes++];
    *take = (Take){point_tensor(point, reel->n_tokens, heads, keys), point, reel, heads,
                   point_cell(point, keys)};
    take->tensor.name = name;
    r->size = plus(r->size, bytes_of(take));
    return GANDER_OK;
}

static gander_status give_memory(gander_recording *r, gander_error *err)
{
    TRY(check_affordable(r->size, "the recording", err));
    r->size = max_size(r->size, 1);
    if (!(r->memory = pages_alloc(r->size)))
        return FAIL(
            err, GANDER_ERROR_MEMORY,
            "out of memory for a recording of %zu MiB; choose fewer hooks, layers, heads or "
            "positions",
            r->size >> 20);
    uint8_t *next = r->memory;
    for (Take *take = r->takes; take != END_OF(r->takes, r->n_takes); next += bytes_of(take++)) {
        take->tensor.data = next;
        bool masked = pattern_matches("*.hook_attn_scores", take->point->token.name);
        for (size_t i = 0; masked && i < bytes_of(take) / sizeof(float); i++)
            ((float *)take->tensor.data)[i] = -INFINITY;
    }
    return GANDER_OK;
}

static gander_status set_up(gander_recording *r, gander_error *err)
{
    size_t n_points = r->runner->model->plan.n_points, n_reels = r->options.n_selections;
    r->reels = arena_alloc(&r->arena, n_reels, sizeof *r->reels);
    r->first_take = arena_alloc(&r->arena, n_points + 1, sizeof *r->first_take);
    if (!r->reels || !r->first_take)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n_reels; i++)
        TRY(read_reel(r, i, err));
    for (size_t point = 0; point < n_points; r->first_take[++point] = r->n_takes)
        for (size_t i = 0; i < n_reels; i++)
            TRY(add_take(r, point, &r->reels[i], err));
    if (n_reels)
        TRY(give_memory(r, err));
    for (Reel *reel = r->reels; reel != END_OF(r->reels, n_reels); reel++) {
        reel->selection.size = sizeof reel->selection;
        gander_hook_options hook = {sizeof hook, &reel->selection, record, reel,
                                    .reads_only = true};
        TRY(gander_hook_attach(r->runner, &hook, &reel->hook, err));
    }
    return GANDER_OK;
}

gander_status gander_recording_create(gander_runner *runner,
                                      const gander_recording_options *options,
                                      gander_recording **out, gander_error *err)
{
    *out = NULL;
    gander_recording_options own;
    TRY(options_read(&own, sizeof own, options, err));
    if (own.n_selections && !own.selections)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a recording has a count but no selections");
    gander_recording *r = mem_alloc(1, sizeof *r);
    if (!r)
        return FAIL_MEMORY(err);
    *r = (gander_recording){runner, own};
    gander_status status = set_up(r, err);
    if (status == GANDER_OK)
        *out = r;
    else
        gander_recording_free(r);
    return status;
}

const gander_tensor *gander_recording_tensor(const gander_recording *recording, size_t index)
{
    return index < recording->n_takes ? &recording->takes[index].tensor : NULL;
}

void gander_recording_free(gander_recording *r)
{
    if (!r)
        return;
    for (size_t i = 0; r->reels && i < r->options.n_selections; i++)
        gander_hook_remove(r->runner, r->reels[i].hook);
    pages_free(r->memory, r->size);
    free(r->takes);
    arena_free(&r->arena);
    free(r);
}
