/* Every architecture, on every device and instruction set, in every weight type. The lists come
 * from the library, so whatever is registered there is tested here. */
#include "harness.h"

#include "gander/gander.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TOKENS = 19, OTHER_TOKENS = 4 };

/* F32 arithmetic differs from ref's only in the order of its sums. At `fast`, an F16 cache errs by
 * 1e-7, and each product with 8-bit activations by 3e-5, of which a dummy has some dozens. */
#define EXACT_BOUND 1e-9
#define FLOAT_BOUND 1e-5
#define QUANTISED_BOUND 2e-3

#define OK(call)                         \
    do {                                 \
        gander_error err;                \
        if ((call) != GANDER_OK)         \
            fail_msg("%s", err.message); \
    } while (0)

typedef struct Session {
    gander_model *model;
    gander_runner *runner;
    size_t vocabulary;
    int32_t tokens[TOKENS];
} Session;

static Session open_session(const char *path, gander_model_options options)
{
    Session s = {0};
    options.size = sizeof options;
    options.threads = 1;
    options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    OK(gander_model_load(path, &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    s.vocabulary = gander_model_describe(s.model)->vocabulary;
    for (size_t i = 0; i < TOKENS; i++)
        s.tokens[i] = (int32_t)((37 * i + 11) % s.vocabulary);
    return s;
}

static void close_session(Session *s)
{
    gander_runner_free(s->runner);
    gander_model_free(s->model);
}

/* How the tokens are fed: in steps of these lengths, with or without two other sequences. */
typedef struct Schedule {
    size_t lengths[6];
    bool in_batch;
} Schedule;

static const Schedule whole = {{TOKENS}}, pieces = {{1, 2, 9, 1, TOKENS - 13}},
                      ragged = {{TOKENS - 1, 1}, .in_batch = true};

/* Returns every token's logits. */
static float *run(const Session *s, const Schedule *schedule)
{
    float *logits = calloc(TOKENS * s->vocabulary, sizeof *logits);
    assert_non_null(logits);
    gander_state *states[3];
    for (size_t i = 0; i < 3; i++)
        OK(gander_state_create(s->model, &states[i], &err));
    for (size_t step = 0, at = 0; at < TOKENS; at += schedule->lengths[step++]) {
        const gander_input inputs[] = {
            {sizeof *inputs, states[0], s->tokens + 5, OTHER_TOKENS - step % OTHER_TOKENS},
            {sizeof *inputs, states[1], s->tokens + at, schedule->lengths[step],
             logits + at * s->vocabulary},
            {sizeof *inputs, states[2], s->tokens + 9, 1},
        };
        OK(gander_step(s->runner, inputs + !schedule->in_batch, schedule->in_batch ? 3 : 1, &err));
    }
    for (size_t i = 0; i < 3; i++)
        gander_state_free(states[i]);
    return logits;
}

static double nmse(const float *got, const float *want, size_t count)
{
    double error = 0, signal = 0;
    for (size_t i = 0; i < count; i++) {
        error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        signal += (double)want[i] * want[i];
    }
    return error / signal;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Rounding may tip a router to another expert, and that token's error then swamps a mean. The
 * median sees the rounding alone; `exact`, which is held to its mean, answers for every token. */
static double median_nmse(const float *got, const float *want, size_t vocabulary)
{
    double errors[TOKENS];
    for (size_t i = 0; i < TOKENS; i++) {
        errors[i] = nmse(got + i * vocabulary, want + i * vocabulary, vocabulary);
        if (!isfinite(errors[i]))
            return INFINITY;
    }
    qsort(errors, TOKENS, sizeof *errors, compare_doubles);
    return errors[TOKENS / 2];
}

typedef struct Row {
    const char *architecture, *type, *path;
    const float *reference;
    bool has_latent;
    size_t failures;
} Row;

static void print_error_cell(Row *row, double error, double bound)
{
    bool passes = error < bound;
    printf(" %8.1e%c", error, passes ? ' ' : '!');
    row->failures += !passes;
}

/* The CPU promises the same bits, and other devices a tolerance. */
static void compare_schedule(Row *row, const Session *s, const Schedule *schedule,
                             const float *alone, double bound)
{
    float *logits = run(s, schedule);
    bool promised = gander_model_describe(s->model)->isa;
    if (memcmp(logits, alone, TOKENS * s->vocabulary * sizeof *logits) == 0)
        printf(" %8s ", "same");
    else
        print_error_cell(row, median_nmse(logits, alone, s->vocabulary), promised ? 0 : bound);
    free(logits);
}

static void check_setup(Row *row, gander_model_options options)
{
    static const char *const forms[] = {"", "latent", "expanded"};
    printf("%-10s %-7s %-7s %-9s %-8s", row->architecture, row->type, options.device,
           options.isa ? options.isa : "", forms[options.mla]);
    options.precision = GANDER_PRECISION_EXACT;
    Session s = open_session(row->path, options);
    float *logits = run(&s, &whole);
    print_error_cell(row, nmse(logits, row->reference, TOKENS * s.vocabulary), EXACT_BOUND);
    free(logits);
    close_session(&s);

    options.precision = GANDER_PRECISION_FAST;
    s = open_session(row->path, options);
    logits = run(&s, &whole);
    double bound = strchr("FB", *row->type) ? FLOAT_BOUND : QUANTISED_BOUND;
    print_error_cell(row, median_nmse(logits, row->reference, s.vocabulary), bound);
    compare_schedule(row, &s, &pieces, logits, bound);
    compare_schedule(row, &s, &ragged, logits, bound);
    putchar('\n');
    free(logits);
    close_session(&s);
}

/* `auto` may choose another form for a piece than for the whole. */
static void check_forms(Row *row, const char *device, const char *isa)
{
    gander_model_options options = {.device = device, .isa = isa};
    if (row->has_latent) {
        options.mla = GANDER_MLA_LATENT;
        check_setup(row, options);
        options.mla = GANDER_MLA_EXPANDED;
    }
    check_setup(row, options);
}

static void check_device(Row *row, const char *device)
{
    if (strcmp(device, "cpu") == 0)
        for (size_t i = 0; gander_cpu_isa(i); i++)
            check_forms(row, device, gander_cpu_isa(i));
    else if (strcmp(device, "ref") != 0 || strcmp(row->type, "F32") == 0) /* It has one path. */
        check_forms(row, device, NULL);
}

static size_t check_model(const char *architecture, const char *type, const char *path)
{
    gander_dummy_options options = {sizeof options, type, .threads = 1};
    OK(gander_dummy(architecture, path, &options, &err));
    Session ref = open_session(
        path, (gander_model_options){.device = "ref", .precision = GANDER_PRECISION_EXACT});
    char *plan;
    OK(gander_model_plan(ref.model, &plan, &err));
    float *reference = run(&ref, &whole);
    Row row = {architecture, type, path, reference, strstr(plan, "latent_attention")};
    gander_free(plan);
    close_session(&ref);
    for (size_t i = 0; gander_device_name(i); i++)
        check_device(&row, gander_device_name(i));
    free(reference);
    return row.failures;
}

static void test_the_matrix(void **path)
{
    size_t failures = 0;
    printf("%-10s %-7s %-7s %-9s %-8s %8s  %8s  %8s  %8s\n", "model", "type", "device", "isa", "mla",
           "exact", "fast", "pieces", "batch");
    for (size_t a = 0; gander_architecture_name(a); a++)
        for (size_t t = 0; gander_type_name(t); t++)
            failures += check_model(gander_architecture_name(a), gander_type_name(t), *path);
    if (failures)
        fail_msg("%zu cells, marked with !, are beyond their bounds", failures);
}

int main(void)
{
    char path[] = "matrix-XXXXXX.gguf";
    int fd = mkstemps(path, strlen(".gguf"));
    if (fd < 0 || close(fd) != 0)
        return 1;
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(test_the_matrix, path)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
