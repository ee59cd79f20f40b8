/* A small model on the devices under test, beside the same on the CPU. */
#ifndef TESTS_GPU_PAIR_H
#define TESTS_GPU_PAIR_H

#include "harness.h"

#include "gander/gander.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { VOCABULARY = 320, WIDTH = 128, MOST_TOKENS = 256 };

typedef struct Side {
    gander_model *model;
    gander_runner *runner;
    gander_state *state;
} Side;

typedef struct Pair {
    Side gpu, cpu;
} Pair;

/* Narrow, since a GPU may be emulated. */
typedef struct Dummy {
    const char *architecture, *config;
    char path[32];
} Dummy;

static inline void make_dummy(Dummy *dummy)
{
    char config[] = "config-XXXXXX";
    strcpy(dummy->path, "dummy-XXXXXX.gguf");
    int fd = mkstemp(config);
    assert_true(fd >= 0 && dprintf(fd, "%s", dummy->config) > 0 && close(fd) == 0);
    assert_int_equal(close(mkstemps(dummy->path, strlen(".gguf"))), 0);
    gander_dummy_options options = {sizeof options, .config = config, .threads = 1};
    OK(gander_dummy(dummy->architecture, dummy->path, &options, &err));
    unlink(config);
}

static inline Side open_side(const Dummy *dummy, gander_model_options options)
{
    Side s;
    options.size = sizeof options;
    options.threads = 1;
    options.precision = GANDER_PRECISION_EXACT;
    options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    OK(gander_model_load(dummy->path, &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    OK(gander_state_create(s.model, &s.state, &err));
    return s;
}

static inline void close_side(Side *s)
{
    gander_state_free(s->state);
    gander_runner_free(s->runner);
    gander_model_free(s->model);
}

static inline Pair open_pair(const Dummy *dummy, gander_model_options options)
{
    gander_model_options same = {.context = options.context,
                                 .context_shift = options.context_shift};
    return (Pair){open_side(dummy, options), open_side(dummy, same)};
}

static inline void close_pair(Pair *p)
{
    close_side(&p->gpu);
    close_side(&p->cpu);
}

/* The tokens depend on the position and the salt. */
static inline gander_status try_feed(const Side *s, size_t count, int salt, gander_error *err)
{
    int32_t tokens[MOST_TOKENS];
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)((37 * (gander_state_position(s->state) + i) + salt) % VOCABULARY);
    return gander_step(s->runner, &(gander_input){sizeof(gander_input), s->state, tokens, count}, 1,
                       err);
}

static inline void feed(const Side *s, size_t count, int salt)
{
    OK(try_feed(s, count, salt, &err));
}

static inline void expect_close(const float *got, const float *want, size_t count)
{
    double error = 0, signal = 0;
    assert_true(got && want);
    for (size_t i = 0; i < count; i++) {
        error += pow((double)got[i] - want[i], 2);
        signal += pow(want[i], 2);
    }
    if (!(error < 1e-9 * signal))
        fail_msg("NMSE %.1e", error / signal);
}

static inline void expect_same_logits(const Pair *p)
{
    expect_close(gander_state_logits(p->gpu.state), gander_state_logits(p->cpu.state), VOCABULARY);
}

static inline void feed_both(const Pair *p, size_t count, int salt)
{
    feed(&p->gpu, count, salt);
    feed(&p->cpu, count, salt);
}

/* Feeds both, and compares. */
static inline void agree(const Pair *p, size_t count, int salt)
{
    feed_both(p, count, salt);
    expect_same_logits(p);
}

static inline gander_counts counts_of(const Side *s)
{
    gander_counts counts = {sizeof counts};
    gander_model_counts(s->model, &counts);
    return counts;
}

#define RWKV7_DUMMY                                                                             \
    {                                                                                           \
        "rwkv7", "{\"num_hidden_layers\": 3, \"hidden_size\": 128, \"intermediate_size\": 128," \
                 "\"vocab_size\": 320, \"decay_low_rank_dim\": 16, \"a_low_rank_dim\": 16,"     \
                 "\"v_low_rank_dim\": 16, \"gate_low_rank_dim\": 16}"                           \
    }

/* A convolution, the delta rule, attention, and routed and shared experts. */
#define HYBRID_DUMMY                                                                               \
    {                                                                                              \
        "qwen35moe",                                                                               \
            "{\"num_hidden_layers\": 4, \"hidden_size\": 128, \"vocab_size\": 320, \"head_dim\": " \
            "16,"                                                                                  \
            "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, "                             \
            "\"full_attention_interval\": 2,"                                                      \
            "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, "                         \
            "\"linear_key_head_dim\": 16,"                                                         \
            "\"linear_value_head_dim\": 16, \"linear_conv_kernel_dim\": 4, \"num_experts\": 4,"    \
            "\"num_experts_per_tok\": 2, \"moe_intermediate_size\": 32, \"tie_word_embeddings\": " \
            "true,"                                                                                \
            "\"shared_expert_intermediate_size\": 32}"                                             \
    }

/* Two head sizes, a window, a lookup table, and two layers that share the others' caches. */
#define SHARING_DUMMY                                                                            \
    {                                                                                            \
        "gemma4", "{\"num_hidden_layers\": 4, \"hidden_size\": 32, \"intermediate_size\": 32,"   \
                  "\"vocab_size\": 320, \"num_attention_heads\": 2, \"num_key_value_heads\": 1," \
                  "\"head_dim\": 16, \"global_head_dim\": 32, \"sliding_window\": 5,"            \
                  "\"num_kv_shared_layers\": 2, \"hidden_size_per_layer_input\": 8,"             \
                  "\"vocab_size_per_layer_input\": 320,"                                         \
                  "\"layer_types\": [\"sliding_attention\", \"full_attention\", "                \
                  "\"sliding_attention\", \"full_attention\"]}"                                  \
    }

/* An indexer, residual streams and n-grams. */
#define SPARSE_DUMMY                                                                             \
    {                                                                                            \
        "qwen4exp", "{\"num_hidden_layers\": 2, \"hidden_size\": 32, \"vocab_size\": 320,"       \
                    "\"head_dim\": 16, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"  \
                    "\"full_attention_interval\": 2, \"linear_num_key_heads\": 1,"               \
                    "\"linear_num_value_heads\": 2, \"linear_key_head_dim\": 16,"                \
                    "\"linear_value_head_dim\": 16, \"hc_count\": 2, \"hc_lowrank\": 8,"         \
                    "\"indexer_n_heads\": 4, \"indexer_kv_heads\": 1, \"indexer_head_dim\": 16," \
                    "\"indexer_budget\": 4, \"indexer_compress_ratio\": 2, \"num_experts\": 4,"  \
                    "\"num_experts_per_tok\": 2, \"moe_intermediate_size\": 32,"                 \
                    "\"shared_expert_intermediate_size\": 32, \"ple_layer_ids\": [1],"           \
                    "\"ple_embed_dim\": 32, \"ngram_size\": 3, \"heads_per_ngram\": 2,"          \
                    "\"ngram_vocab_size_base\": 100, \"split_ngram_parts\": 1}"                  \
    }

/* Its encoder is the deeper stack. */
#define ENCODER_DUMMY                                                                             \
    {                                                                                             \
        "t5",                                                                                     \
            "{\"num_layers\": 4, \"num_decoder_layers\": 3, \"d_model\": 32, \"d_ff\": 32,"       \
            "\"d_kv\": 16, \"num_heads\": 2, \"vocab_size\": 320, \"decoder_start_token_id\": 0}" \
    }

#endif
