/* Which positions, layers and heads the page draws. The options are read before the model loads,
 * and are checked against it afterwards. */
#include "inspect.h"

enum { USUAL_TOKENS = 128, MOST_TOKENS = 1024 };

static size_t last_of(gander_indices indices)
{
    return indices.items[indices.count - 1];
}

static int refuse_positions(const Arguments *a)
{
    return usage_error(a->command,
                       "--positions takes one stretch of at most %d, like 0-99, not \"%s\"",
                       MOST_TOKENS, a->positions);
}

int scope_read(const Arguments *a, Scope *scope)
{
    gander_indices positions;
    CHECK(parse_indices(a, "--layers", a->layers, &scope->layers));
    CHECK(parse_indices(a, "--heads", a->heads, &scope->heads));
    CHECK(parse_indices(a, "--positions", a->positions, &positions));
    if (!positions.count)
        return 0;
    scope->first = positions.items[0];
    scope->end = last_of(positions) + 1;
    /* An image may fold into one token, so with any the length is judged later. */
    bool too_long = positions.count > MOST_TOKENS && !a->images.count;
    return scope->end - scope->first > positions.count || too_long ? refuse_positions(a) : 0;
}

static size_t most_heads(const gander_model *model)
{
    size_t most = 0;
    const gander_point *point;
    for (size_t i = 0; (point = gander_hook_point(model, i)); i++)
        if (point->over_keys && point->token.shape[0] > most)
            most = point->token.shape[0];
    return most;
}

/* The first of the positions that the token before `end` stands for. An image is folded into its
 * last token, unless --positions ends within it, or begins within it or at its start. */
static size_t start_of_row(const Inspection *inspection, size_t end)
{
    const Sequence *s = &inspection->sequence;
    for (size_t i = 0; i < s->n_images; i++) {
        size_t first = inspection->start + s->image_starts[i];
        if (inspection->start + image_end(s, i) == end &&
            (!inspection->arguments->positions || first > inspection->scope.first))
            return first;
    }
    return end - 1;
}

/* Goes back from the end of the stretch. Without --positions, this also finds its start. */
static int choose_positions(Inspection *inspection)
{
    const Arguments *a = inspection->arguments;
    Scope *scope = &inspection->scope;
    size_t most = a->positions ? MOST_TOKENS : USUAL_TOKENS, at = scope->end;
    size_t *positions = arena_alloc(a->arena, most, sizeof *positions);
    if (!positions)
        return out_of_memory();
    for (; at > scope->first && scope->n_tokens < most; at = start_of_row(inspection, at))
        positions[most - ++scope->n_tokens] = at - 1;
    if (a->positions && at > scope->first)
        return refuse_positions(a);
    scope->first = at;
    scope->positions = positions + (most - scope->n_tokens);
    return 0;
}

size_t scope_row(const Scope *scope, size_t position)
{
    size_t row = 0;
    while (row < scope->n_tokens && scope->positions[row] < position)
        row++;
    return row;
}

int scope_fit(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    Scope *scope = &inspection->scope;
    size_t layers = gander_model_describe(s->model)->layers, heads = most_heads(s->model);
    if (scope->layers.count && last_of(scope->layers) >= layers)
        return failure("there is no layer %zu: this model has layers 0 to %zu",
                       last_of(scope->layers), layers - 1);
    if (scope->heads.count && last_of(scope->heads) >= heads)
        return failure("there is no head %zu: this model has heads 0 to %zu", last_of(scope->heads),
                       heads - 1);
    size_t start = inspection->start, end = start + s->prompt.n_tokens;
    if (!inspection->arguments->positions) {
        scope->first = start;
        scope->end = end;
    }
    if (scope->first < start || scope->end > end)
        return failure("--positions %s is outside the prompt, which has positions %zu to %zu",
                       inspection->arguments->positions, start, end - 1);
    CHECK(choose_positions(inspection));
    scope->tokens = s->prompt.tokens + (scope->first - start);
    scope->n_later = end - scope->end;
    return 0;
}
