/* Runs the whole prompt through the model and its reference, a slice at a time, and measures how
 * far apart they are at each place. */
#include "inspect.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* In a longer prompt, a column shows the worst of several positions. */
    MOST_COLUMNS = 256,
    SLICE_BYTES = 256 << 20, /* Of the reference's values. */
};

typedef struct Quantity {
    const char *grid, *source;
    bool cached; /* Read from the KV cache after the step, so that its rounding counts. */
} Quantity;

static const Quantity embedding = {"error.embedding", "hook_embed"};
static const Quantity final_logits = {"error.logits", "hook_unembed"};

/* In the order that a layer computes them. */
static const Quantity in_a_layer[] = {
    {"error.latent", "latent", true},
    {"error.keys", "rotated_keys", true},
    {"error.keys", "keys", true},
    {"error.values", "values", true},
    {"error.keys", "linear_attn.hook_k"},
    {"error.values", "linear_attn.hook_v"},
    {"error.state", "linear_attn.hook_state"},
    {"error.resid_mid", "hook_resid_mid"},
    {"error.resid_post", "hook_resid_post"},
};

enum { N_IN_A_LAYER = COUNT_OF(in_a_layer) };

/* One quantity of one layer. */
typedef struct Series {
    Inspection *inspection;
    char name[sizeof(Mismatch){0}.name];
    const gander_point *point; /* NULL for a cache. */
    size_t width;              /* Of one token's values; 0 if the model has none. */
    Grid *grid;
    size_t position; /* Where the slice begins. */
    float *expected; /* The reference's values for the slice. A cache has room for ours after. */
} Series;

/* Its rank is 0 if the state has none of that name. */
static gander_tensor find_cache(const gander_state *state, const char *name)
{
    gander_tensor cache;
    for (size_t i = 0; i < gander_state_cache_count(state); i++)
        if (!gander_state_cache(state, i, &cache, NULL) && strcmp(cache.name, name) == 0)
            return cache;
    return (gander_tensor){0};
}

static Series find_series(const Sequence *s, size_t layer, const Quantity *quantity)
{
    Series found = {0};
    if (quantity->cached) {
        snprintf(found.name, sizeof found.name, "%s.%zu", quantity->source, layer);
        gander_tensor cache = find_cache(s->state, found.name);
        found.width = cache.rank ? values_from_axis(&cache, 1) : 0;
    } else if ((found.point = find_point(s->model, layer, quantity->source))) {
        snprintf(found.name, sizeof found.name, "%s", found.point->token.name);
        found.width = values_from_axis(&found.point->token, 0);
    }
    return found;
}

static size_t room_for_a_token(const Series *series)
{
    return series->point ? series->width : 2 * series->width;
}

static int declare_series(Inspection *inspection, size_t layer, const Quantity *quantity,
                          size_t columns)
{
    Comparison *c = &inspection->comparison;
    Series ours = find_series(&inspection->sequence, layer, quantity);
    Series theirs = find_series(&c->reference, layer, quantity);
    if (ours.width != theirs.width)
        return failure("%s has %zu values for a token in %s, but %zu in %s; compare models of one "
                       "shape",
                       ours.width ? ours.name : theirs.name, ours.width,
                       inspection->arguments->model, theirs.width, c->name);
    if (ours.width) {
        ours.inspection = inspection;
        ours.grid = grid_declare(&inspection->grids, quantity->grid, layer, CELL_F32, 1, columns);
        c->series[c->n_series++] = ours;
        c->token_bytes += room_for_a_token(&ours) * sizeof(float);
    }
    return 0;
}

int comparison_declare(Inspection *inspection)
{
    Comparison *c = &inspection->comparison;
    size_t layers = gander_model_describe(inspection->sequence.model)->layers;
    size_t their_layers = gander_model_describe(c->reference.model)->layers;
    if (layers != their_layers)
        return failure("%s has %zu layers, but %s has %zu; compare models of one shape",
                       inspection->arguments->model, layers, c->name, their_layers);
    if (!(c->series = arena_alloc(inspection->arguments->arena, layers * N_IN_A_LAYER + 2,
                                  sizeof *c->series)))
        return out_of_memory();
    size_t n_tokens = inspection->sequence.prompt.n_tokens;
    c->span = divide_up(n_tokens, MOST_COLUMNS);
    size_t columns = divide_up(n_tokens, c->span);
    CHECK(declare_series(inspection, GANDER_NO_LAYER, &embedding, columns));
    for (size_t i = 0; i < layers * N_IN_A_LAYER; i++)
        CHECK(declare_series(inspection, i / N_IN_A_LAYER, &in_a_layer[i % N_IN_A_LAYER], columns));
    return declare_series(inspection, GANDER_NO_LAYER, &final_logits, columns);
}

/* The squared error, as a share of the reference's squares. */
static double relative_error(const float *got, const float *expected, size_t n)
{
    if (memcmp(got, expected, n * sizeof *got) == 0)
        return 0;
    double errors = 0, squares = 0;
    for (size_t i = 0; i < n; i++) {
        double error = (double)got[i] - expected[i];
        errors += error * error;
        squares += (double)expected[i] * expected[i];
    }
    double share = errors == 0 ? 0 : errors / squares;
    return isnan(share) ? INFINITY : share;
}

/* Keeps the earliest mismatch, by position and then by the order of computation. A value depends
 * only on what is earlier in that order, so that mismatch has no other as its cause. */
static void keep_if_first(Mismatch *first, const Series *series, size_t position, double error)
{
    if (first->grid &&
        (first->position < position || (first->position == position && first->grid < series->grid)))
        return;
    const Inspection *inspection = series->inspection;
    *first = (Mismatch){series->grid, .position = position, .error = error,
                        .token = inspection->sequence.prompt.tokens[position - inspection->start]};
    memcpy(first->name, series->name, sizeof first->name);
}

static void measure(const Series *series, size_t position, size_t n_tokens, const float *got)
{
    Comparison *c = &series->inspection->comparison;
    const float *expected = series->expected + (position - series->position) * series->width;
    for (size_t t = 0; t < n_tokens; t++, position++) {
        size_t at = t * series->width, column = (position - series->inspection->start) / c->span;
        double error = relative_error(got + at, expected + at, series->width);
        float *worst = (float *)series->grid->data + column;
        *worst = fmaxf(*worst, (float)error);
        if (error > 0)
            keep_if_first(&c->difference, series, position, error);
        if (error > c->tolerance)
            keep_if_first(&c->departure, series, position, error);
    }
}

static bool keep_expected(void *user, const gander_activation *seen)
{
    const Series *series = user;
    memcpy(series->expected + (seen->position - series->position) * series->width,
           seen->tensor.data, seen->n_tokens * series->width * sizeof *series->expected);
    return true;
}

static bool measure_seen(void *user, const gander_activation *seen)
{
    measure(user, seen->position, seen->n_tokens, seen->tensor.data);
    return true;
}

static int measure_cache(const Series *series, const gander_state *state, size_t n_tokens)
{
    const gander_state *reference = series->inspection->comparison.reference.state;
    float *got = series->expected + n_tokens * series->width;
    size_t first = find_cache(state, series->name).shape[0] - n_tokens;
    CHECK_CALL(gander_state_cache_read, reference, series->name, first, n_tokens, series->expected);
    CHECK_CALL(gander_state_cache_read, state, series->name, first, n_tokens, got);
    measure(series, series->position, n_tokens, got);
    return 0;
}

static int compare_slice(Inspection *inspection, gander_state *state, size_t done, size_t n_tokens)
{
    Comparison *c = &inspection->comparison;
    for (size_t i = 0; i < c->n_series; i++)
        c->series[i].position = inspection->start + done;
    gander_input theirs = prompt_input(&c->reference, done, n_tokens);
    gander_input ours = prompt_input(&inspection->sequence, done, n_tokens);
    ours.state = state;
    CHECK_CALL(gander_step, c->reference.runner, &theirs, 1);
    CHECK_CALL(gander_step, inspection->sequence.runner, &ours, 1);
    for (size_t i = 0; i < c->n_series; i++)
        if (!c->series[i].point)
            CHECK(measure_cache(&c->series[i], state, n_tokens));
    return 0;
}

/* Gives each series its part of `room`, and its hooks. */
static int attach_series(Inspection *inspection, float *room, size_t slice)
{
    Comparison *c = &inspection->comparison;
    const gander_selection all = {0};
    for (Series *s = c->series; s < c->series + c->n_series; s++) {
        s->expected = room;
        room += slice * room_for_a_token(s);
        if (!s->point)
            continue;
        CHECK(read_point(c->reference.runner, s->point, all, keep_expected, s));
        CHECK(read_point(inspection->sequence.runner, s->point, all, measure_seen, s));
    }
    return 0;
}

/* It runs on a fork, which leaves the model's own state for the rest of the page. */
static int compare_slices(Inspection *inspection, size_t slice)
{
    gander_state *fork;
    CHECK_CALL(gander_state_fork, inspection->sequence.state, &fork);
    size_t total = inspection->sequence.prompt.n_tokens;
    gander_progress progress = progress_bar();
    int status = 0;
    for (size_t done = 0; done < total && !status; done += slice)
        status = progress.report(progress.user, "comparing", done, total)
                     ? compare_slice(inspection, fork, done, min_size(slice, total - done))
                     : failure("interrupted");
    gander_state_free(fork);
    return status;
}

int comparison_run(Inspection *inspection)
{
    const Comparison *c = &inspection->comparison;
    const Sequence *own = &inspection->sequence;
    const gander_model_info *info = gander_model_describe(own->model);
    size_t slice = min_size(own->prompt.n_tokens, info->chunk);
    slice = info->window ? min_size(slice, info->window) : slice; /* It keeps no older rows. */
    while (slice > 1 && slice * c->token_bytes > SLICE_BYTES)
        slice /= 2;
    CHECK(check_memory((double)(slice * c->token_bytes), "comparing", "try --chunk 1"));
    float *room = calloc(slice, c->token_bytes);
    int status = room ? attach_series(inspection, room, slice) : out_of_memory();
    if (!status)
        status = compare_slices(inspection, slice);
    gander_hooks_clear(own->runner);
    gander_hooks_clear(c->reference.runner);
    free(room);
    return status;
}

static void print_mismatch(const char *what, const Mismatch *mismatch)
{
    printf("%s: %s at position %zu, with an error of %.2g\n", what, mismatch->name,
           mismatch->position, mismatch->error);
}

void comparison_print(const Comparison *c)
{
    erase_progress();
    if (c->departure.grid)
        print_mismatch("first departure", &c->departure);
    else
        printf("no departure: no error is above %g\n", c->tolerance);
    if (c->difference.grid)
        print_mismatch("first difference", &c->difference);
    else
        puts("no difference: every value is the same");
}
