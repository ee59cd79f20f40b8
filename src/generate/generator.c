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

static bool is_fed(gander_generator *g)
{
    return g->piece_is_fed |= g->state->position > g->drawn_at;
}

static gander_status feed_all(gander_generator *const *generators, size_t count,
                              gander_input *inputs, DeviceSampler **samplers, gander_error *err)
{
    for (size_t i = 0; i < count; i++) {
        gander_generator *g = generators[i];
        if (g->runner != generators[0]->runner)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "generators in one step must share a runner");
        if (is_fed(g))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "generator %zu has no token to feed; call gander_generate() first", i);
        inputs[i] = (gander_input){sizeof *inputs, g->state, &g->reply.piece.token, 1};
        samplers[i] = g->reply.piece.finish ? NULL : continuation_device_sampler(&g->reply);
    }
    TRY(step_and_sample(generators[0]->runner, inputs, samplers, count, err));
    for (size_t i = 0; i < count; i++)
        generators[i]->piece_is_fed = true;
    return GANDER_OK;
}

gander_status gander_generators_feed(gander_generator *const *generators, size_t count,
                                     gander_error *err)
{
    if (count == 0)
        return GANDER_OK;
    gander_input *inputs = mem_alloc(count, sizeof *inputs);
    DeviceSampler **samplers = mem_alloc(count, sizeof(DeviceSampler *));
    gander_status status =
        inputs && samplers ? feed_all(generators, count, inputs, samplers, err) : FAIL_MEMORY(err);
    free(inputs);
    free(samplers);
    return status;
}

gander_status gander_generate(gander_generator *g, const gander_piece **piece, gander_error *err)
{
    *piece = NULL;
    if (g->reply.piece.finish)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the reply has already finished");
    if (!is_fed(g))
        TRY(feed_all(&g, 1, &(gander_input){0}, &(DeviceSampler *){NULL}, err));
    TRY(continuation_check_state(&g->reply, g->state, err));
    TRY(continuation_choose(&g->reply, g->state, 0, NULL, err));
    g->piece_is_fed = false;
    g->drawn_at = g->state->position;
    *piece = &g->reply.piece;
    return GANDER_OK;
}
