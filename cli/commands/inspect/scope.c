/* Which positions, layers and heads the page draws. */
#include "inspect.h"

enum { USUAL_TOKENS = 128, MOST_TOKENS = 1024 };

static size_t last_of(gander_indices indices)
{
    return indices.items[indices.count - 1];
}

static int read_stretch(const Arguments *a, Scope *scope)
{
    gander_indices positions;
    int status = parse_indices(a, "--positions", a->positions, &positions);
    if (status || !positions.count)
        return status;
    scope->first = positions.items[0];
    scope->n_tokens = positions.count;
    if (last_of(positions) - scope->first >= positions.count || positions.count > MOST_TOKENS)
        status = usage_error(a->command,
                             "--positions takes one stretch of at most %d, like 0-99, not \"%s\"",
                             MOST_TOKENS, a->positions);
    indices_free(&positions);
    return status;
}

int scope_read(const Arguments *a, Scope *scope)
{
    int status = parse_indices(a, "--layers", a->layers, &scope->layers);
    if (!status)
        status = parse_indices(a, "--heads", a->heads, &scope->heads);
    return status ? status : read_stretch(a, scope);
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
    if (!scope->n_tokens) {
        scope->n_tokens = smaller(s->prompt.n_tokens, USUAL_TOKENS);
        scope->first = end - scope->n_tokens;
    }
    if (scope->first < start || scope->first + scope->n_tokens > end)
        return failure("--positions %s is outside the prompt, which has positions %zu to %zu",
                       inspection->arguments->positions, start, end - 1);
    scope->tokens = s->prompt.tokens + (scope->first - start);
    scope->n_later = end - scope->first - scope->n_tokens;
    return 0;
}

bool scope_has_layer(const Scope *scope, size_t layer)
{
    for (size_t i = 0; i < scope->layers.count; i++)
        if (scope->layers.items[i] == layer)
            return true;
    return !scope->layers.count;
}

void scope_free(Scope *scope)
{
    indices_free(&scope->layers);
    indices_free(&scope->heads);
}
