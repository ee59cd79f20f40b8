#include "gander/generate.h"

#include "generate/stops.h"
#include "runtime/runner.h"
#include "text/tokenizer.h"

#include <math.h>
#include <string.h>

struct gander_generator {
    gander_runner *runner;
    gander_state *state;
    gander_generate_options options; /* Without what it points to. */
    gander_sampler *sampler;
    gander_decoder *decoder; /* NULL without a tokenizer. */
    Stops stops;
    gander_piece piece;
    size_t n_generated;
    bool piece_is_fed;
    Arena arena;
};

/* The caller's settings, with a ban on the rows that no text ever trained. */
static gander_status create_sampler(gander_generator *g, gander_error *err)
{
    const gander_model *model = g->runner->model;
    gander_sampling sampling = model->sampling;
    if (g->options.sampling)
        TRY(options_read(&sampling, sizeof sampling, g->options.sampling, err));
    size_t n_rows = model->tokenizer ? model->info.vocabulary : 0, n_padding = 0;
    for (size_t id = 0; id < n_rows; id++)
        n_padding += tokenizer_is_padding(model->tokenizer, (int32_t)id);
    gander_logit_bias *biases =
        arena_alloc(&g->arena, sampling.n_biases + n_padding, sizeof *biases);
    if (!biases)
        return FAIL_MEMORY(err);
    if (sampling.n_biases && !sampling.biases)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_biases is set, but biases is NULL");
    for (size_t i = 0; i < sampling.n_biases; i++)
        biases[i] = sampling.biases[i];
    for (size_t id = 0; id < n_rows; id++)
        if (tokenizer_is_padding(model->tokenizer, (int32_t)id))
            biases[sampling.n_biases++] = (gander_logit_bias){(int32_t)id, -INFINITY};
    sampling.size = sizeof sampling;
    sampling.biases = biases;
    return gander_sampler_create(&sampling, model->info.vocabulary, &g->sampler, err);
}

static gander_status prepare(gander_generator *g, const gander_generate_options *options,
                             gander_error *err)
{
    const gander_model *model = g->runner->model;
    TRY(options_read(&g->options, sizeof g->options, options, err));
    if (g->state->model != model)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the state belongs to another model");
    if (g->options.n_stops && !model->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "stop strings need a tokenizer: %s",
                    model->no_tokenizer.message);
    TRY(create_sampler(g, err));
    size_t longest = 0;
    if (model->tokenizer) {
        TRY(gander_decoder_create(model->tokenizer, false, &g->decoder, err));
        longest = 2 * tokenizer_longest_text(model->tokenizer); /* A push, and a flush. */
    }
    return stops_init(&g->stops, g->options.stops, g->options.n_stops, longest, &g->arena, err);
}

gander_status gander_generator_create(gander_runner *runner, gander_state *state,
                                      const gander_generate_options *options,
                                      gander_generator **out, gander_error *err)
{
    *out = NULL;
    gander_generator *g = mem_alloc(1, sizeof *g);
    if (!g)
        return FAIL_MEMORY(err);
    *g = (gander_generator){runner, state, .piece_is_fed = true};
    gander_status status = prepare(g, options, err);
    if (status == GANDER_OK)
        *out = g;
    else
        gander_generator_free(g);
    return status;
}

void gander_generator_free(gander_generator *g)
{
    if (!g)
        return;
    gander_sampler_free(g->sampler);
    gander_decoder_free(g->decoder);
    arena_free(&g->arena);
    free(g);
}

static gander_finish finish_of(const gander_generator *g, int32_t token)
{
    const gander_model *model = g->runner->model;
    if (!g->options.ignore_eos && model_is_end(model, token))
        return GANDER_FINISH_EOS;
    if (g->n_generated == g->options.max_tokens)
        return GANDER_FINISH_LENGTH;
    return state_room(g->state) == 0 && !model->context_shift ? GANDER_FINISH_CONTEXT
                                                              : GANDER_FINISH_NONE;
}

/* After a lone BOS the reply begins a text. After anything else, its first space is part of it. */
static bool begins_text(const gander_generator *g)
{
    return g->n_generated == 1 && g->state->position == 1 &&
           g->state->tokens[0] == gander_tokenizer_bos(g->runner->model->tokenizer);
}

static void write_text(gander_generator *g, gander_piece *piece)
{
    if (g->decoder && begins_text(g))
        decoder_begin_text(g->decoder);
    size_t length;
    if (g->decoder && piece->finish != GANDER_FINISH_EOS) {
        const char *text = gander_decoder_push(g->decoder, piece->token, &length);
        stops_add(&g->stops, text, length);
    }
    if (g->decoder && piece->finish) {
        const char *text = gander_decoder_flush(g->decoder, &length);
        stops_add(&g->stops, text, length);
    }
    if (stops_release(&g->stops, piece->finish, &piece->length))
        piece->finish = GANDER_FINISH_STOP;
    piece->text = g->stops.released;
}

gander_status gander_generate(gander_generator *g, const gander_piece **piece, gander_error *err)
{
    *piece = NULL;
    if (g->piece.finish)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the reply has already finished");
    if (!g->piece_is_fed) {
        gander_input input = {sizeof input, g->state, &g->piece.token, 1};
        TRY(gander_step(g->runner, &input, 1, err));
        g->piece_is_fed = true;
    }
    TRY(state_check_valid(g->state, err));
    const float *logits = gander_state_logits(g->state);
    if (!logits)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "there is nothing to continue; feed a prompt first");
    TRY(gander_sample(g->sampler, logits, &g->piece.token, err));
    g->piece_is_fed = false;
    g->n_generated++;
    if (g->options.logprobs)
        g->piece.logprob =
            gander_logprob(logits, g->runner->model->info.vocabulary, g->piece.token);
    g->piece.finish = finish_of(g, g->piece.token);
    write_text(g, &g->piece);
    *piece = &g->piece;
    return GANDER_OK;
}
