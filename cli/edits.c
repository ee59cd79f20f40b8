/* --edit: zeroing, scaling and adding to what a hook point holds. */
#include "edits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool read_factor(const char **text, const char *prefix, float *out)
{
    const char *at = *text;
    double value;
    if (!skip_prefix(&at, prefix) || !parse_number(at, &at, &value) || !isfinite((float)value))
        return false;
    *out = (float)value;
    *text = at;
    return true;
}

static int read_edit(const Arguments *a, const char *text, Edit *edit)
{
    *edit = (Edit){text, .scale = 1, .times = 1};
    const char *rest;
    int status = selection_parse(a, text, &edit->selection, &rest);
    if (status)
        return status;
    if (strcmp(rest, ":zero") == 0) {
        edit->scale = 0;
        return 0;
    }
    if (read_factor(&rest, ":scale=", &edit->scale) && !*rest)
        return 0;
    read_factor(&rest, ":times=", &edit->times);
    if (skip_prefix(&rest, ":add=") && *rest)
        return check_input_spared(a, rest, "--edit") ? EXIT_FAILED
                                                     : vector_read(rest, &edit->vector);
    return usage_error(a->command, "an --edit ends in :zero, :scale=X or :add=FILE, unlike \"%s\"",
                       text);
}

int edits_read(const Arguments *a, Sequence *s)
{
    if (a->edits.count && !(s->edits = calloc(a->edits.count, sizeof *s->edits)))
        return out_of_memory();
    int status = 0;
    for (; !status && s->n_edits < a->edits.count; s->n_edits++)
        status = read_edit(a, a->edits.items[s->n_edits], &s->edits[s->n_edits]);
    return status;
}

/* Of one head, and of all chosen heads, for one token. */
typedef struct Sizes {
    size_t heads, head;
} Sizes;

static Sizes sizes_of(const gander_point *point, const gander_tensor *tensor)
{
    Sizes sizes = {point->has_heads ? tensor->shape[!point->heads_first] : 1, 1};
    for (size_t i = 1 + point->has_heads; i < tensor->rank; i++)
        sizes.head *= tensor->shape[i];
    return sizes;
}

static bool apply(void *user, const gander_activation *seen)
{
    const Edit *edit = user;
    const gander_point *point = gander_hook_point(edit->model, seen->point);
    Sizes sizes = sizes_of(point, &seen->tensor);
    float *x = seen->tensor.data;
    for (size_t cell = 0; cell < seen->n_tokens * sizes.heads; cell++) {
        size_t head = point->heads_first ? cell / seen->n_tokens : cell % sizes.heads;
        size_t start = edit->vector.count > sizes.head ? head * sizes.head : 0;
        for (size_t i = 0; i < sizes.head; i++, x++) {
            if (point->over_keys && *x == -INFINITY)
                continue; /* The causal mask stays. */
            *x = edit->scale == 0 ? 0 : *x * edit->scale;
            if (edit->vector.count)
                *x += edit->times * edit->vector.values[start + i];
        }
    }
    return true;
}

static int check_target(const Edit *edit, const gander_tensor *tensor)
{
    size_t index, count = edit->vector.count;
    gander_error err;
    if (gander_hook_find(edit->model, tensor->name, &index, &err))
        return report(&err);
    const gander_point *point = gander_hook_point(edit->model, index);
    Sizes sizes = sizes_of(point, tensor);
    if (!point->writable)
        return failure("%s is read-only; edit what it is computed from", tensor->name);
    if (tensor->element != GANDER_F32)
        return failure("%s holds experts' numbers; edit the router's logits or scores",
                       tensor->name);
    if (count && point->over_keys)
        return failure("%s grows with the sequence, so no vector fits it", tensor->name);
    if (count && count != sizes.head && count != sizes.heads * sizes.head)
        return failure("the vector of --edit %s has %zu numbers, but %s has %zu for each token%s",
                       edit->text, count, tensor->name, sizes.heads * sizes.head,
                       sizes.heads > 1 ? "; give those, or one head's" : "");
    return 0;
}

/* A recording of no tokens tells what a selection chooses, and in what shapes. */
static int check_targets(gander_runner *runner, const Edit *edit)
{
    gander_recording_options options = {sizeof options, &edit->selection, 1};
    gander_recording *empty;
    gander_error err;
    if (gander_recording_create(runner, &options, &empty, &err))
        return report(&err);
    int status = 0;
    for (size_t i = 0; !status && gander_recording_tensor(empty, i); i++)
        status = check_target(edit, gander_recording_tensor(empty, i));
    gander_recording_free(empty);
    return status;
}

int edits_attach(const Sequence *s)
{
    for (Edit *edit = s->edits; s->edits && edit < s->edits + s->n_edits; edit++) {
        edit->model = s->model;
        int status = check_targets(s->runner, edit);
        if (status)
            return status;
        gander_hook_options options = {sizeof options, &edit->selection, apply, edit};
        gander_error err;
        if (gander_hook_attach(s->runner, &options, NULL, &err))
            return report(&err);
    }
    return 0;
}

void edits_free(Sequence *s)
{
    for (size_t i = 0; i < s->n_edits; i++) {
        selection_free(&s->edits[i].selection);
        free(s->edits[i].vector.values);
    }
    free(s->edits);
}
