/* A router's scores and choices. The tap has the chosen experts, their shares, and the logits. */
#include "backend/cpu/route.h"
#include "hooks/table.h"

#include <string.h>

typedef struct Router {
    const ProbeCall *call;
    Table scores, indices;
    size_t experts, chosen;
    float *scratch;
} Router;

static float *row_of(const Router *r, size_t value, size_t row)
{
    return r->call->values[value] + row * (value == 2 ? r->experts : r->chosen);
}

static void follow_scores(const Router *r, size_t row, const float *scores)
{
    const ProbeCall *call = r->call;
    route_choose(call->kernels, &call->op->route, scores, r->experts, row_of(r, 0, row),
                 r->scratch);
    route_share(call->kernels, &call->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
}

/* The experts that a hook chose get the shares that their scores earn. */
static gander_status follow_indices(const Router *r, size_t row, const int32_t *indices,
                                    gander_error *err)
{
    const ProbeCall *call = r->call;
    for (size_t i = 0; i < r->chosen; i++) {
        if (indices[i] < 0 || (size_t)indices[i] >= r->experts)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a hook on %s chose expert %d: this model has experts 0 to %zu",
                        r->indices.point->token.name, indices[i], r->experts - 1);
        row_of(r, 0, row)[i] = (float)indices[i];
    }
    float *scores = table_cell(&r->scores, row, 0);
    if (!scores)
        route_score(call->kernels, &call->op->route, row_of(r, 2, row), r->experts,
                    scores = r->scratch);
    route_share(call->kernels, &call->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
    return GANDER_OK;
}

gander_status probe_router(ProbeCall *call, gander_error *err)
{
    Router r = {call, .experts = plan_width(call->plan, call->op->route.logits),
                .chosen = call->op->route.routing.chosen};
    r.scores = table_create(call, ROUTER_SCORES);
    r.indices = table_create(call, ROUTER_INDICES);
    r.scratch = TAKE(call, float, 2 * r.experts);
    if (!call->values)
        return GANDER_OK;
    float *scores;
    for (size_t row = 0; row < call->rows->count; row++)
        if ((scores = table_cell(&r.scores, row, 0)))
            route_score(call->kernels, &call->op->route, row_of(&r, 2, row), r.experts, scores);
    TRY(table_show(&r.scores, err));

    for (size_t row = 0; row < call->rows->count; row++) {
        if ((scores = table_edit(&r.scores, row, 0)))
            follow_scores(&r, row, scores);
        int32_t *indices = (int32_t *)table_cell(&r.indices, row, 0);
        for (size_t i = 0; indices && i < r.chosen; i++)
            indices[i] = (int32_t)row_of(&r, 0, row)[i];
    }
    TRY(table_show(&r.indices, err));

    for (size_t row = 0; row < call->rows->count; row++)
        if (table_edit(&r.indices, row, 0))
            TRY(follow_indices(&r, row, (int32_t *)table_edit(&r.indices, row, 0), err));
    return GANDER_OK;
}
