/* Gathering what hooks read into whole tensors. */
#include "base/text.h"
#include "hooks/hooks.h"
#include "runtime/runner.h"

#include <math.h>
#include <string.h>

/* One of a recording's selections, with the positions that it chooses. */
typedef struct Selected {
    const gander_recording *recording;
    gander_selection selection;
    size_t first, n_tokens; /* The recorded range, as indices among the chosen positions. */
    size_t *positions;      /* The positions in that range. */
    uint64_t hook;
} Selected;

/* One of a recording's tensors. */
typedef struct Recorded {
    gander_tensor tensor;
    gander_record_target target;
    const Selected *selected;
} Recorded;

struct gander_recording {
    gander_runner *runner;
    gander_recording_options options;
    Selected *selections;
    Recorded *tensors;    /* By point. */
    size_t *first_tensor; /* For each point, where its tensors begin; and then their count. */
    size_t n_tensors, tensor_capacity;
    uint8_t *memory;
    size_t size;
    Arena arena;
};

static bool copy_activation(const gander_record_target *to, size_t row,
                            const gander_activation *seen)
{
    const gander_point *point = to->point;
    const gander_tensor *from = &seen->tensor;
    size_t n_shown = point->has_heads ? from->shape[!point->heads_first] : 1;
    size_t from_cell = point_cell(point, from->shape[from->rank - 1]);
    size_t to_cell = point_cell(point, to->n_keys);
    float *data = (float *)to->data + row * to->n_tokens * to->n_heads * to_cell;
    gander_indices present = {seen->positions, seen->n_tokens};
    for (size_t column = 0; column < to->n_tokens; column++) {
        size_t position = to->positions[row * to->n_tokens + column];
        if (position < seen->position || position > seen->positions[seen->n_tokens - 1] ||
            !indices_have(present, position))
            continue;
        size_t token = indices_below(present, position);
        for (size_t head = 0; head < to->n_heads; head++) {
            size_t shown = to->heads ? to->heads[head] : head;
            if (shown >= n_shown)
                return false;
            size_t source =
                point->heads_first ? shown * seen->n_tokens + token : token * n_shown + shown;
            size_t place =
                point->heads_first ? head * to->n_tokens + column : column * to->n_heads + head;
            memcpy(data + place * to_cell, (float *)from->data + source * from_cell,
                   min_size(from_cell, to_cell) * sizeof(float));
        }
    }
    return true;
}

bool gander_record(void *target, const gander_activation *seen)
{
    gander_record_target to;
    bool fits = options_read(&to, sizeof to, target, NULL) == GANDER_OK;
    for (; fits && seen; seen = seen->next)
        fits = seen->sequence < to.n_sequences && copy_activation(&to, seen->sequence, seen);
    return fits;
}

static bool record(void *user, const gander_activation *seen)
{
    const Selected *selected = user;
    const gander_recording *r = selected->recording;
    for (size_t i = r->first_tensor[seen->point]; i < r->first_tensor[seen->point + 1]; i++)
        if (r->tensors[i].selected == selected && seen->input == r->options.input)
            copy_activation(&r->tensors[i].target, 0, seen);
    return true;
}

static gander_status read_selection(gander_recording *r, size_t index, gander_error *err)
{
    const gander_recording_options *o = &r->options;
    const void *given = (const uint8_t *)o->selections + index * o->selections->size;
    Selected *selected = &r->selections[index];
    selected->recording = r;
    TRY(selection_read(&r->runner->model->plan, given, &selected->selection, err));
    gander_indices *positions = &selected->selection.positions;
    size_t *kept = arena_alloc(&r->arena, positions->count, sizeof *kept);
    if (!kept)
        return FAIL_MEMORY(err);
    if (positions->count)
        positions->items = memcpy(kept, positions->items, positions->count * sizeof *kept);
    selected->first = indices_below(*positions, o->position);
    selected->n_tokens =
        indices_below(*positions, plus(o->position, o->n_tokens)) - selected->first;
    return GANDER_OK;
}

static size_t bytes_of(const Recorded *recorded)
{
    const gander_record_target *t = &recorded->target;
    return times(times(t->n_tokens, t->n_heads),
                 times(point_cell(t->point, t->n_keys), sizeof(float)));
}

static gander_status add_tensor(gander_recording *r, size_t index, const Selected *selected,
                                gander_error *err)
{
    const gander_point *point = &r->runner->model->plan.points[index];
    Match match = selection_match(&r->runner->model->plan, &selected->selection, point);
    const char *name = match.name;
    for (size_t i = r->first_tensor[index]; name && i < r->n_tensors; i++)
        name = r->tensors[i].tensor.name == name ? NULL : name;
    if (!name)
        return GANDER_OK;
    if (!RESERVE(r->tensors, r->tensor_capacity, r->n_tensors + 1))
        return FAIL_MEMORY(err);
    size_t keys = plus(r->options.position, r->options.n_tokens);
    Recorded *recorded = &r->tensors[r->n_tensors++];
    *recorded =
        (Recorded){point_tensor(point, selected->n_tokens, match.n_heads, keys),
                   {.point = point, .n_sequences = 1, selected->n_tokens, match.n_heads, keys},
                   selected};
    recorded->tensor.name = name;
    r->size = plus(r->size, bytes_of(recorded));
    return GANDER_OK;
}

static gander_status give_memory(gander_recording *r, gander_error *err)
{
    TRY(check_affordable(r->size, "the recording", err));
    for (Selected *selected = r->selections;
         selected != END_OF(r->selections, r->options.n_selections); selected++) {
        if (!(selected->positions =
                  arena_alloc(&r->arena, selected->n_tokens, sizeof *selected->positions)))
            return FAIL_MEMORY(err);
        for (size_t i = 0; i < selected->n_tokens; i++)
            selected->positions[i] = index_at(selected->selection.positions, selected->first + i);
    }
    r->size = max_size(r->size, 1);
    if (!(r->memory = pages_alloc(r->size)))
        return FAIL(
            err, GANDER_ERROR_MEMORY,
            "out of memory for a recording of %zu MiB; choose fewer hooks, layers, heads or "
            "positions",
            r->size >> 20);
    uint8_t *next = r->memory;
    for (Recorded *recorded = r->tensors; recorded != END_OF(r->tensors, r->n_tensors);
         next += bytes_of(recorded++)) {
        recorded->tensor.data = recorded->target.data = next;
        recorded->target.positions = recorded->selected->positions;
        bool masked = pattern_matches("*.hook_attn_scores", recorded->target.point->token.name);
        for (size_t i = 0; masked && i < bytes_of(recorded) / sizeof(float); i++)
            ((float *)recorded->tensor.data)[i] = -INFINITY;
    }
    return GANDER_OK;
}

static gander_status set_up(gander_recording *r, gander_error *err)
{
    size_t n_points = r->runner->model->plan.n_points, n_selections = r->options.n_selections;
    r->selections = arena_alloc(&r->arena, n_selections, sizeof *r->selections);
    r->first_tensor = arena_alloc(&r->arena, n_points + 1, sizeof *r->first_tensor);
    if (!r->selections || !r->first_tensor)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n_selections; i++)
        TRY(read_selection(r, i, err));
    for (size_t point = 0; point < n_points; r->first_tensor[++point] = r->n_tensors)
        for (size_t i = 0; i < n_selections; i++)
            TRY(add_tensor(r, point, &r->selections[i], err));
    if (n_selections)
        TRY(give_memory(r, err));
    for (Selected *selected = r->selections; selected != END_OF(r->selections, n_selections);
         selected++) {
        selected->selection.size = sizeof selected->selection;
        gander_hook_options hook = {sizeof hook, &selected->selection, record, selected,
                                    .reads_only = true};
        TRY(gander_hook_attach(r->runner, &hook, &selected->hook, err));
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
    if (own.n_selections && has_encoder(runner->model))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "a recording has one range of positions, but an encoder-decoder has two; "
                    "attach gander_record() to each point instead");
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
    return index < recording->n_tensors ? &recording->tensors[index].tensor : NULL;
}

void gander_recording_free(gander_recording *r)
{
    if (!r)
        return;
    for (size_t i = 0; r->selections && i < r->options.n_selections; i++)
        gander_hook_remove(r->runner, r->selections[i].hook);
    pages_free(r->memory, r->size);
    free(r->tensors);
    arena_free(&r->arena);
    free(r);
}
