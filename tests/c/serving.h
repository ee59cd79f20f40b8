/* A dummy behind a scheduler, and replies to compare with a plain generator's. */
#ifndef TESTS_SERVING_H
#define TESTS_SERVING_H

#include "gander/gander.h"
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_TOKENS = 1700, MOST_REPLY = 96 };

#ifdef __SANITIZE_THREAD__ /* It makes arithmetic very slow. */
#define DUMMY_CONFIG TINY_CONFIG
#else
#define DUMMY_CONFIG NULL
#endif

typedef struct Served {
    gander_model *model;
    gander_runner *runner;
    gander_scheduler *scheduler;
} Served;

static inline void restart(Served *s, gander_scheduler_options options)
{
    options.size = sizeof options;
    gander_scheduler_free(s->scheduler);
    OK(gander_scheduler_create(s->runner, &options, &s->scheduler, &err));
}

static inline Served serve_dummy(const char *architecture, gander_model_options options)
{
    Served s = {0};
    char path[] = "served-XXXXXX.gguf";
    assert_int_equal(close(mkstemps(path, strlen(".gguf"))), 0);
    gander_dummy_options dummy = {sizeof dummy, "q8_0", DUMMY_CONFIG, .threads = 1};
    OK(gander_dummy(architecture, path, &dummy, &err));
    options.size = sizeof options;
    options.threads = 1;
    options.mla = GANDER_MLA_LATENT;
    OK(gander_model_load(path, &options, &s.model, &err));
    unlink(path);
    OK(gander_runner_create(s.model, &s.runner, &err));
    restart(&s, (gander_scheduler_options){0});
    return s;
}

static inline void stop_serving(Served *s)
{
    gander_scheduler_free(s->scheduler);
    gander_runner_free(s->runner);
    gander_model_free(s->model);
}

typedef struct Tokens {
    int32_t ids[MOST_TOKENS];
    size_t count;
} Tokens;

static inline uint32_t next_random(uint32_t *seed)
{
    *seed = *seed * 1664525 + 1013904223;
    return *seed >> 12;
}

/* `tokens` and then `count` letters, of which the first is `seed` itself. */
static inline Tokens with_more(Tokens tokens, size_t count, uint32_t seed)
{
    for (size_t i = 0; i < count; i++)
        tokens.ids[tokens.count++] = (int32_t)(i ? 'a' + next_random(&seed) % 26 : 'A' + seed % 32);
    return tokens;
}

static inline Tokens some_tokens(size_t count, uint32_t seed)
{
    return with_more((Tokens){0}, count, seed);
}

typedef struct Answer {
    int32_t tokens[MOST_REPLY];
    float logprobs[MOST_REPLY];
    size_t count;
    size_t leaves_after; /* So many tokens; 0 for never. */
    size_t n_ends;
    gander_finish finish;
    gander_status status;
    gander_usage usage;
    gander_state *state;
} Answer;

static inline void add_piece(Answer *answer, const gander_piece *piece)
{
    assert_in_range(answer->count, 0, MOST_REPLY - 1);
    answer->tokens[answer->count] = piece->token;
    answer->logprobs[answer->count++] = piece->logprob;
    answer->finish = piece->finish;
}

static inline bool collect(void *user, const gander_event *event)
{
    Answer *answer = user;
    assert_int_equal(answer->n_ends, 0);
    answer->usage = *event->usage;
    if (event->piece)
        add_piece(answer, event->piece);
    if (event->kind == GANDER_EVENT_END) {
        answer->n_ends++;
        answer->status = event->error ? event->error->status : GANDER_OK;
        answer->state = event->state;
    }
    return !answer->leaves_after || answer->count < answer->leaves_after;
}

static inline gander_generate_options drawing(size_t n_tokens, const gander_sampling *sampling)
{
    static const gander_sampling warm = {sizeof warm, .temperature = 1, .seed = 7};
    return (gander_generate_options){sizeof(gander_generate_options), n_tokens,
                                     sampling ? sampling : &warm, .ignore_eos = true,
                                     .logprobs = true};
}

static inline gander_request request_for(const Tokens *prompt,
                                         const gander_generate_options *options, Answer *answer)
{
    return (gander_request){
        sizeof(gander_request), prompt->ids, prompt->count, options, collect, answer};
}

static inline void drain(const Served *s)
{
    while (gander_scheduler_step(s->scheduler))
        continue;
}

static inline gander_state *state_after(const Served *s, const int32_t *tokens, size_t n_tokens)
{
    gander_state *state;
    OK(gander_state_create(s->model, &state, &err));
    gander_input input = {sizeof input, state, tokens, n_tokens};
    OK(gander_step(s->runner, &input, 1, &err));
    return state;
}

/* Asserts that `answer` has the bits of a reply that had no batch, no cache and no drafts. */
static inline void check_answer(const Served *s, const Tokens *prompt,
                                const gander_generate_options *options, const Answer *answer)
{
    gander_state *state = state_after(s, prompt->ids, prompt->count);
    gander_generator *generator;
    OK(gander_generator_create(s->runner, state, options, &generator, &err));
    Answer alone = {0};
    for (const gander_piece *piece; !alone.finish; add_piece(&alone, piece))
        OK(gander_generate(generator, &piece, &err));
    gander_generator_free(generator);
    gander_state_free(state);
    assert_int_equal(answer->n_ends, 1);
    assert_int_equal(answer->status, GANDER_OK);
    assert_int_equal(answer->finish, alone.finish);
    assert_int_equal(answer->count, alone.count);
    assert_memory_equal(answer->tokens, alone.tokens, sizeof alone.tokens);
    assert_memory_equal(answer->logprobs, alone.logprobs, sizeof alone.logprobs);
}

static inline Answer ask_with(const Served *s, const Tokens *prompt,
                              gander_generate_options options, const size_t *branch)
{
    Answer answer = {0};
    gander_request request = request_for(prompt, &options, &answer);
    request.branches = branch;
    request.n_branches = branch != NULL;
    OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
    drain(s);
    check_answer(s, prompt, &options, &answer);
    return answer;
}

static inline Answer ask(const Served *s, Tokens prompt)
{
    return ask_with(s, &prompt, drawing(3, NULL), NULL);
}

static inline Tokens with_answer(Tokens tokens, const Answer *answer)
{
    memcpy(tokens.ids + tokens.count, answer->tokens, answer->count * sizeof *answer->tokens);
    tokens.count += answer->count;
    return tokens;
}

static inline gander_scheduler_stats stats_of(const Served *s)
{
    gander_scheduler_stats stats = {sizeof stats};
    gander_scheduler_describe(s->scheduler, &stats);
    return stats;
}

static inline void check_same_logits(const Served *s, const gander_state *a, const gander_state *b)
{
    assert_non_null(gander_state_logits(a));
    assert_memory_equal(gander_state_logits(a), gander_state_logits(b),
                        gander_model_describe(s->model)->vocabulary * sizeof(float));
}

#endif
