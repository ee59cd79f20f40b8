/* A model's file changes while the model is in use. */
#include "harness.h"

#include "gander/gander.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct Loaded {
    char path[32];
    gander_model *model;
} Loaded;

static Loaded load_dummy(gander_model_options options)
{
    Loaded l = {"changed-XXXXXX.gguf"};
    assert_int_equal(close(mkstemps(l.path, strlen(".gguf"))), 0);
    OK(gander_dummy("llama", l.path, NULL, &err));
    options.size = sizeof options;
    options.threads = 2;
    OK(gander_model_load(l.path, &options, &l.model, &err));
    return l;
}

static bool cut_file(void *path, const gander_activation *activation)
{
    (void)activation;
    return truncate(path, 0) == 0;
}

static void a_cut_within_a_step_fails_it(void **unused)
{
    (void)unused;
    struct sigaction before, after;
    sigaction(SIGBUS, NULL, &before);
    Loaded l = load_dummy((gander_model_options){.residence = GANDER_RESIDENCE_FILE});
    gander_runner *runner;
    gander_state *state;
    OK(gander_runner_create(l.model, &runner, &err));
    OK(gander_state_create(l.model, &state, &err));
    OK(gander_hook_add(runner, "blocks.0.hook_resid_post", cut_file, l.path, &err));
    gander_error err;
    gander_input input = {sizeof input, state, (int32_t[]){1, 2, 3}, 3};
    assert_int_equal(gander_step(runner, &input, 1, &err), GANDER_ERROR_IO);
    assert_non_null(strstr(err.message, "has changed"));
    assert_null(gander_state_logits(state));
    uint64_t fingerprint;
    assert_int_equal(gander_model_fingerprint(l.model, &fingerprint, &err), GANDER_ERROR_IO);
    gander_state_free(state);
    gander_runner_free(runner);
    gander_model_free(l.model);
    unlink(l.path);
    sigaction(SIGBUS, NULL, &after);
    assert_true(after.sa_handler == before.sa_handler);
}

static bool cut_on_progress(void *path, const char *task, uint64_t done, uint64_t total)
{
    (void)task, (void)done, (void)total;
    return truncate(path, 0) == 0;
}

static void a_cut_within_loading_fails_it(void **unused)
{
    (void)unused;
    Loaded l = load_dummy((gander_model_options){0});
    gander_model_free(l.model);
    gander_error err;
    gander_model_options options = {sizeof options, .progress = {cut_on_progress, l.path}};
    assert_int_equal(gander_model_load(l.path, &options, &l.model, &err), GANDER_ERROR_IO);
    assert_non_null(strstr(err.message, "has changed"));
    unlink(l.path);
}

static void a_late_fingerprint_is_of_the_weights_that_were_loaded(void **unused)
{
    (void)unused;
    const char *types[] = {NULL, NULL, "q8_0"};
    uint64_t fingerprints[3];
    for (size_t i = 0; i < 3; i++) {
        Loaded l = load_dummy((gander_model_options){.type = types[i]});
        assert_true(i == 0 || truncate(l.path, 0) == 0);
        OK(gander_model_fingerprint(l.model, &fingerprints[i], &err));
        assert_int_equal(fingerprints[i], fingerprints[0]);
        gander_model_free(l.model);
        unlink(l.path);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cut_within_a_step_fails_it),
        cmocka_unit_test(a_cut_within_loading_fails_it),
        cmocka_unit_test(a_late_fingerprint_is_of_the_weights_that_were_loaded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
