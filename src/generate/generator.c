#include "generate/continuation.h"
#include "runtime/runner.h"

struct gander_generator {
    gander_runner *runner;
    gander_state *state;
    Continuation reply;
    bool piece_is_fed;
    size_t drawn_at; /* The state's position when the piece was drawn. */
};

gander_status gander_generator_create(gander_runner *runner, gander_state *state,
                                      const gander_generate_options *options,
                                      gander_generator **out, gander_error *err)
{
    *out = NULL;
    if (state->model != runner->model)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the state belongs to another model");
    gander_generator *g = mem_alloc(1, sizeof *g);
    if (!g)
        return FAIL_MEMORY(err);
    *g = (gander_generator){runner, state, .piece_is_fed = true};
    gander_status status = continuation_init(&g->reply, runner->model, options, err);
    if (status == GANDER_OK)
        *out = g;
    else
        gander_generator_free(g);
    return status;
}

void gander_generator_free(gander_generator *g)
{
    if (g)
        continuation_free(&g->reply);
    free(g);
}

gander_status gander_generate(gander_generator *g, const gander_piece **piece, gander_error *err)
{
    *piece = NULL;
    if (g->reply.piece.finish)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the reply has already finished");
    g->piece_is_fed |= g->state->position > g->drawn_at;
    if (!g->piece_is_fed) {
        gander_input input = {sizeof input, g->state, &g->reply.piece.token, 1};
        Draw *draw = continuation_draw(&g->reply);
        TRY(step_and_draw(g->runner, &input, &draw, 1, err));
        g->piece_is_fed = true;
    }
    TRY(state_check_valid(g->state, err));
    if (!g->state->has_logits)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "there is nothing to continue; feed a prompt first");
    TRY(continuation_choose(&g->reply, g->state, 0, NULL, err));
    g->piece_is_fed = false;
    g->drawn_at = g->state->position;
    *piece = &g->reply.piece;
    return GANDER_OK;
}
