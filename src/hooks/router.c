/* A router's scores and choices. The tap has the chosen experts, their shares, and the logits. */
#include "backend/cpu/route.h"
#include "hooks/table.h"

#include <string.h>

typedef struct Router {
    const Look *look;
    Table scores, indices;
    size_t experts, chosen;
    float *scratch;
} Router;

static float *row_of(const Router *r, size_t value, size_t row)
{
    return r->look->values[value] + row * (value == 2 ? r->experts : r->chosen);
}

static void follow_scores(const Router *r, size_t row, const float *scores)
{
    const Look *look = r->look;
    route_choose(look->kernels, &look->op->route, scores, r->experts, row_of(r, 0, row),
                 r->scratch);
    route_share(look->kernels, &look->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
}

/* The experts that a hook chose get the shares that their scores earn. */
static gander_status follow_indices(const Router *r, size_t row, const int32_t *indices,
                                    gander_error *err)
{
    const Look *look = r->look;
    for (size_t i = 0; i < r->chosen; i++) {
        if (indices[i] < 0 || (size_t)indices[i] >= r->experts)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a hook on %s chose expert %d: this model has experts 0 to %zu",
                        r->indices.point->token.name, indices[i], r->experts - 1);
        row_of(r, 0, row)[i] = (float)indices[i];
    }
    float *scores = table_cell(&r->scores, row, 0);
    if (!scores)
        route_score(look->kernels, &look->op->route, row_of(r, 2, row), r->experts,
                    scores = r->scratch);
    route_share(look->kernels, &look->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
    return GANDER_OK;
}

gander_status look_at_router(Look *look, gander_error *err)
{
    Router r = {look, .experts = plan_width(look->plan, look->op->route.logits),
                .chosen = look->op->route.routing.chosen};
    r.scores = table_create(look, ROUTER_SCORES);
    r.indices = table_create(look, ROUTER_INDICES);
    r.scratch = TAKE(look, float, 2 * r.experts);
    if (!look->values)
        return GANDER_OK;
    float *scores;
    for (size_t row = 0; row < look->rows->count; row++)
        if ((scores = table_cell(&r.scores, row, 0)))
            route_score(look->kernels, &look->op->route, row_of(&r, 2, row), r.experts, scores);
    TRY(table_show(&r.scores, err));

    for (size_t row = 0; row < look->rows->count; row++) {
        if ((scores = table_edit(&r.scores, row, 0)))
            follow_scores(&r, row, scores);
        int32_t *indices = (int32_t *)table_cell(&r.indices, row, 0);
        for (size_t i = 0; indices && i < r.chosen; i++)
            indices[i] = (int32_t)row_of(&r, 0, row)[i];
    }
    TRY(table_show(&r.indices, err));

    for (size_t row = 0; row < look->rows->count; row++)
        if (table_edit(&r.indices, row, 0))
            TRY(follow_indices(&r, row, (int32_t *)table_edit(&r.indices, row, 0), err));
    return GANDER_OK;
}
