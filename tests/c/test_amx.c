/* How AMX is chosen, and what it survives, on an emulated Xeon. */
#include "emulated/xeon.h"
#include "harness.h"

#include "gander/gander.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TOKENS = 40 };

static char folder[] = "amx-XXXXXX", path[64];

typedef struct Session {
    gander_model *model;
    gander_runner *runner;
    const gander_model_info *info;
} Session;

static Session open_session(gander_model_options options)
{
    Session s;
    options.size = sizeof options;
    options.threads = options.threads ? options.threads : 1;
    options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    OK(gander_model_load(path, &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    s.info = gander_model_describe(s.model);
    return s;
}

static void close_session(Session s)
{
    gander_runner_free(s.runner);
    gander_model_free(s.model);
}

static float *run(Session s)
{
    int32_t tokens[TOKENS];
    for (size_t i = 0; i < TOKENS; i++)
        tokens[i] = (int32_t)((37 * i + 11) % s.info->vocabulary);
    float *logits = calloc(TOKENS * s.info->vocabulary, sizeof *logits);
    assert_non_null(logits);
    gander_state *state;
    OK(gander_state_create(s.model, &state, &err));
    OK(gander_step(s.runner, &(gander_input){sizeof(gander_input), state, tokens, TOKENS, logits},
                   1, &err));
    gander_state_free(state);
    return logits;
}

/* Closes both. */
static bool same_bits(Session a, Session b)
{
    float *first = run(a), *second = run(b);
    bool same =
        memcmp((void *)first, (void *)second, TOKENS * a.info->vocabulary * sizeof *first) == 0;
    free(first);
    free(second);
    close_session(a);
    close_session(b);
    return same;
}

/* The permission changes the whole process, so no other ISA may ask for it. */
static void test_it_is_the_default(void **unused)
{
    (void)unused;
    amx_requests = 0;
    Session s = open_session((gander_model_options){.isa = "avx512"});
    assert_string_equal(s.info->isa, "avx512");
    free(run(s));
    close_session(s);
    assert_int_equal(amx_requests, 0);

    s = open_session((gander_model_options){0});
    assert_string_equal(s.info->isa, "amx");
    assert_true(amx_requests > 0);
    close_session(s);
}

static void test_a_refusal_gives_avx512(void **unused)
{
    (void)unused;
    linux_denies_amx = true;
    Session denied = open_session((gander_model_options){.isa = "amx"});
    Session by_default = open_session((gander_model_options){0});
    linux_denies_amx = false;
    assert_string_equal(by_default.info->isa, "avx512");
    close_session(by_default);
    assert_string_equal(denied.info->isa, "avx512");
    assert_true(same_bits(denied, open_session((gander_model_options){.isa = "avx512"})));
}

static void test_exact_is_that_of_avx512(void **unused)
{
    (void)unused;
    gander_model_options options = {.isa = "amx", .precision = GANDER_PRECISION_EXACT};
    Session amx = open_session(options);
    options.isa = "avx512";
    assert_true(same_bits(amx, open_session(options)));
}

/* With an F32 cache, only the weights' products can take the tiles. */
static void test_weights_and_attention_take_the_tiles(void **unused)
{
    (void)unused;
    static const struct {
        const char *type, *cache_type;
        bool bytes, bf16;
    } cases[] = {
        {"F32", "f32", false, false}, {"BF16", "f32", false, true}, {"F16", "f32", false, true},
        {"Q4_0", "f32", true, false}, {"F32", "f16", false, true},  {"F32", "q8_0", true, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Session s = open_session((gander_model_options){
            .isa = "amx", .type = cases[i].type, .cache_type = cases[i].cache_type});
        emulated_byte_products = emulated_bf16_products = 0;
        free(run(s));
        assert_int_equal(emulated_byte_products > 0, cases[i].bytes);
        assert_int_equal(emulated_bf16_products > 0, cases[i].bf16);
        close_session(s);
    }
}

/* By turns this leaves no configuration, and one whose shapes fit no kernel. */
static bool replace_configuration(void *user, const gander_activation *activation)
{
    (void)activation;
    size_t *calls = user;
    emulated_ldtilecfg((uint8_t[64]){++*calls % 2, [16] = 4, [48] = 1});
    return true;
}

static void test_a_hook_may_replace_the_configuration(void **unused)
{
    (void)unused;
    for (size_t i = 0; i < 4; i++) {
        gander_model_options options = {.isa = "amx", .type = i % 2 ? "Q8_0" : NULL};
        Session plain = open_session(options);
        options.threads = i < 2 ? 1 : 3; /* New threads begin with no configuration. */
        Session hooked = open_session(options);
        size_t calls = 0;
        OK(gander_hook_add(hooked.runner, "blocks.*.hook_resid_*", replace_configuration, &calls,
                           &err));
        assert_true(same_bits(plain, hooked));
        assert_true(calls > 1);
    }
}

/* Returns how many subfolders the cache has, once `isa` has used it. */
static size_t use_cache_folder(const char *isa, glob_t *found)
{
    Session s = open_session((gander_model_options){.isa = isa});
    gander_scheduler *scheduler;
    gander_scheduler_options options = {sizeof options, .cache_folder = folder};
    OK(gander_scheduler_create(s.runner, &options, &scheduler, &err));
    gander_scheduler_free(scheduler);
    close_session(s);
    char pattern[64];
    snprintf(pattern, sizeof pattern, "%s/*/", folder);
    globfree(found);
    assert_int_equal(glob(pattern, 0, NULL, found), 0);
    return found->gl_pathc;
}

static void test_its_cached_states_are_kept_apart(void **unused)
{
    (void)unused;
    assert_false(same_bits(open_session((gander_model_options){.isa = "amx"}),
                           open_session((gander_model_options){.isa = "avx512"})));
    glob_t found = {0};
    assert_int_equal(use_cache_folder("avx512", &found), 1);
    linux_denies_amx = true;
    assert_int_equal(use_cache_folder("amx", &found), 1);
    linux_denies_amx = false;
    assert_int_equal(use_cache_folder("amx", &found), 2);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_int_equal(rmdir(found.gl_pathv[i]), 0);
    globfree(&found);
}

static int make_model(void **unused)
{
    (void)unused;
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/model.gguf", folder);
    OK(gander_dummy("llama", path, &(gander_dummy_options){sizeof(gander_dummy_options), "BF16"},
                    &err));
    return 0;
}

static int remove_model(void **unused)
{
    (void)unused;
    return unlink(path) || rmdir(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_it_is_the_default),
        cmocka_unit_test(test_a_refusal_gives_avx512),
        cmocka_unit_test(test_exact_is_that_of_avx512),
        cmocka_unit_test(test_weights_and_attention_take_the_tiles),
        cmocka_unit_test(test_a_hook_may_replace_the_configuration),
        cmocka_unit_test(test_its_cached_states_are_kept_apart),
    };
    return cmocka_run_group_tests(tests, make_model, remove_model);
}
