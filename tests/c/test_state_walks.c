/* Random sequences of step, fork, mark, rewind, save and load, against recomputation from the
 * tokens alone. A first argument gives the number of seeds. */
#include "serving.h"
#include "tiny_model.h"

enum { N_SEQUENCES = 4, N_MOVES = 150, LONGEST_STEP = 48, LONGEST_SEQUENCE = 200 };

static unsigned long n_seeds = 2;

/* A state, and what it should hold. */
typedef struct Sequence {
    gander_state *state;
    Tokens tokens;
    bool is_marked;
    size_t mark, reach;
    size_t source_length; /* Of an encoder-decoder's first input. */
} Sequence;

typedef struct Walk {
    Served served;
    const gander_model_info *info;
    uint32_t first_seed, seed;
    Sequence sequences[N_SEQUENCES];
    size_t n_compared, n_rewound;
} Walk;

#define EXPECT(w, condition)                                                              \
    do {                                                                                  \
        if (!(condition))                                                                 \
            fail_msg("%s, seed %u: not so: %s", (w)->info->architecture, (w)->first_seed, \
                     #condition);                                                         \
    } while (0)

static size_t below(Walk *w, size_t limit)
{
    return next_random(&w->seed) % limit;
}

static Sequence *any_sequence(Walk *w)
{
    return &w->sequences[below(w, N_SEQUENCES)];
}

static void check(Walk *w, const Sequence *s)
{
    size_t count = s->tokens.count;
    EXPECT(w, gander_state_position(s->state) == count);
    EXPECT(w, memcmp(gander_state_tokens(s->state), s->tokens.ids, count * sizeof(int32_t)) == 0);
    const void *logits = gander_state_logits(s->state);
    if (!logits)
        return;
    gander_state *fresh;
    OK(gander_state_create(w->served.model, &fresh, &err));
    gander_input all = {sizeof all, fresh, s->tokens.ids, count, .source_length = s->source_length};
    OK(gander_step(w->served.runner, &all, 1, &err));
    const void *expected = gander_state_logits(fresh);
    EXPECT(w, memcmp(logits, expected, w->info->vocabulary * sizeof(float)) == 0);
    gander_state_free(fresh);
    w->n_compared++;
}

static void step_some(Walk *w)
{
    gander_input inputs[N_SEQUENCES] = {0};
    Sequence *stepped[N_SEQUENCES];
    size_t n_inputs = 0;
    for (Sequence *s = w->sequences; s < w->sequences + N_SEQUENCES; s++) {
        if (below(w, 2) || s->tokens.count > LONGEST_SEQUENCE)
            continue;
        size_t count = 1 + below(w, below(w, 2) ? 3 : LONGEST_STEP);
        stepped[n_inputs] = s;
        inputs[n_inputs++] =
            (gander_input){sizeof *inputs, s->state, s->tokens.ids + s->tokens.count, count,
                           .skip_logits = below(w, 8) == 0};
        if (w->info->has_encoder && !s->tokens.count)
            inputs[n_inputs - 1].source_length = s->source_length = 1 + below(w, count);
        while (count--)
            s->tokens.ids[s->tokens.count++] = (int32_t)below(w, w->info->vocabulary);
    }
    OK(gander_step(w->served.runner, inputs, n_inputs, &err));
    for (size_t i = 0; i < n_inputs; i++) {
        EXPECT(w, inputs[i].skip_logits || gander_state_logits(inputs[i].state));
        check(w, stepped[i]);
    }
}

static void fork_one(Walk *w)
{
    const Sequence *from = any_sequence(w);
    Sequence fork = {.tokens = from->tokens, .source_length = from->source_length},
             *to = any_sequence(w);
    OK(gander_state_fork(from->state, &fork.state, &err));
    gander_state_free(to->state);
    *to = fork;
    check(w, to);
}

static void mark_one(Walk *w)
{
    Sequence *s = any_sequence(w);
    s->is_marked = true;
    s->mark = s->tokens.count;
    s->reach = below(w, LONGEST_STEP);
    OK(gander_state_mark(s->state, s->reach, &err));
}

static void rewind_one(Walk *w)
{
    Sequence *s = any_sequence(w);
    size_t lowest = s->is_marked && below(w, 4) ? s->mark : 0;
    size_t position = lowest + below(w, s->tokens.count - lowest + 1);
    bool is_covered = !w->info->state_bytes || position == s->tokens.count ||
                      (s->is_marked && position >= s->mark && position <= s->mark + s->reach);
    bool has_shifted = gander_state_dropped(s->state);
    if (w->info->has_encoder) /* It cannot go back into its source, but anywhere else. */
        has_shifted = !(is_covered = position >= s->source_length);
    gander_status status = gander_state_rewind(s->state, position, NULL);
    if (status == GANDER_OK) {
        EXPECT(w, is_covered);
        w->n_rewound += position < s->tokens.count;
        s->tokens.count = position;
        s->is_marked &= position >= s->mark;
    } else {
        EXPECT(w, status == GANDER_ERROR_STATE && (!is_covered || has_shifted));
    }
    check(w, s);
}

static void save_and_load(Walk *w)
{
    const Sequence *from = any_sequence(w);
    Sequence *to = any_sequence(w);
    if (below(w, 8) == 0) {
        OK(gander_state_save(from->state, "saved.state", &err));
        OK(gander_state_load(to->state, "saved.state", &err));
    } else {
        void *bytes;
        size_t size;
        OK(gander_state_save_buffer(from->state, &bytes, &size, &err));
        OK(gander_state_load_buffer(to->state, bytes, size, &err));
        gander_free(bytes);
    }
    *to = (Sequence){to->state, from->tokens, .source_length = from->source_length};
    check(w, to);
}

static void reset_one(Walk *w)
{
    Sequence *s = any_sequence(w);
    gander_state_reset(s->state);
    *s = (Sequence){s->state};
    check(w, s);
}

static void walk_from(Walk *w, uint32_t seed)
{
    static void (*const moves[])(Walk *) = {
        step_some, step_some,  step_some,  step_some,  fork_one,      mark_one,
        mark_one,  rewind_one, rewind_one, rewind_one, save_and_load, reset_one,
    };
    w->first_seed = w->seed = seed;
    for (Sequence *s = w->sequences; s < w->sequences + N_SEQUENCES; s++) {
        *s = (Sequence){0};
        OK(gander_state_create(w->served.model, &s->state, &err));
    }
    for (size_t i = 0; i < N_MOVES; i++)
        moves[below(w, sizeof moves / sizeof *moves)](w);
    for (Sequence *s = w->sequences; s < w->sequences + N_SEQUENCES; s++)
        gander_state_free(s->state);
}

static void walk(const char *architecture, gander_model_options options)
{
    static uint32_t seed;
    Walk w = {0};
    write_tiny_model(architecture, "model.gguf");
    options = reproducible(options);
    OK(gander_model_load("model.gguf", &options, &w.served.model, &err));
    OK(gander_runner_create(w.served.model, &w.served.runner, &err));
    w.info = gander_model_describe(w.served.model);
    for (unsigned long i = 0; i < n_seeds; i++)
        walk_from(&w, ++seed);
    EXPECT(&w, w.n_compared > N_MOVES / 3 && w.n_rewound > 0);
    stop_serving(&w.served);
}

static void in_every_architecture(void **unused)
{
    (void)unused;
    for (size_t i = 0; gander_architecture_name(i); i++)
        walk(gander_architecture_name(i), (gander_model_options){.chunk = 32});
}

static void with_a_context_that_shifts(void **unused)
{
    (void)unused;
    gander_model_options options = {.context = 72, .context_shift = true};
    walk("llama", options);
    walk("qwen35", options);
    walk("deepseek2", options);
}

static void with_8_bit_weights_and_cache(void **unused)
{
    (void)unused;
    walk("deepseek2", (gander_model_options){.type = "q8_0", .cache_type = "q8_0"});
}

int main(int argc, char **argv)
{
    n_seeds = argc > 1 ? strtoul(argv[1], NULL, 10) : n_seeds;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_every_architecture),
        cmocka_unit_test(with_a_context_that_shifts),
        cmocka_unit_test(with_8_bit_weights_and_cache),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
