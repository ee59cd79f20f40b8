/* Every architecture, on every device and instruction set, in every weight type. The lists come
 * from the library, so whatever is registered there is tested here.
 *
 * test_matrix GPU [TYPE]... has rows for that device instead, alone and beside the CPU. */
#include "allowance.h"
#include "harness.h"

#include "gander/gander.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { TOKENS = 19, OTHER_TOKENS = 4, MOST_PINNED = 1 << 16 };

/* F32 arithmetic differs from ref's only in the order of its sums, and at `fast` an F16 cache errs
 * by 1e-7. How far 8-bit activations move the logits depends on the model, so that bound is a
 * multiple of how far 8-bit weights, which are rounded in the same way, move them in ref. AMX
 * rounds the other activations to BF16, so there BF16 weights give the measure. */
#define EXACT_BOUND 1e-9
#define FLOAT_BOUND 1e-5
#define ROUNDING_MULTIPLE 3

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

/* How the tokens are fed: in steps of these lengths, with or without two other sequences, and
 * with or without a passage through a state file after each. */
typedef struct Schedule {
    size_t lengths[6];
    bool in_batch, resumes;
} Schedule;

static const Schedule whole = {{TOKENS}}, pieces = {{1, 2, 9, 1, TOKENS - 13}},
                      ragged = {{TOKENS - 1, 1}, .in_batch = true},
                      resumed = {{TOKENS - 6, 1, 5}, .resumes = true};

static void resume_from_file(const Session *s, gander_state **state)
{
    void *bytes;
    size_t size;
    OK(gander_state_save_buffer(*state, &bytes, &size, &err));
    gander_state_free(*state);
    OK(gander_state_create(s->model, state, &err));
    OK(gander_state_load_buffer(*state, bytes, size, &err));
    gander_free(bytes);
}

/* Returns every token's logits. */
static float *run(const Session *s, const Schedule *schedule)
{
    float *logits = calloc(TOKENS * s->vocabulary, sizeof *logits);
    assert_non_null(logits);
    gander_state *states[3];
    for (size_t i = 0; i < 3; i++)
        OK(gander_state_create(s->model, &states[i], &err));
    const gander_input sources[] = {{sizeof *sources, states[0], s->tokens, 1},
                                    {sizeof *sources, states[1], s->tokens + 3, 9},
                                    {sizeof *sources, states[2], s->tokens + 1, 4}};
    if (gander_model_describe(s->model)->has_encoder) /* Then `schedule` is for its decoder. */
        OK(gander_step(s->runner, sources + !schedule->in_batch, schedule->in_batch ? 3 : 1, &err));
    for (size_t step = 0, at = 0; at < TOKENS; at += schedule->lengths[step++]) {
        const gander_input inputs[] = {
            {sizeof *inputs, states[0], s->tokens + 5, OTHER_TOKENS - step % OTHER_TOKENS},
            {sizeof *inputs, states[1], s->tokens + at, schedule->lengths[step],
             logits + at * s->vocabulary},
            {sizeof *inputs, states[2], s->tokens + 9, 1},
        };
        OK(gander_step(s->runner, inputs + !schedule->in_batch, schedule->in_batch ? 3 : 1, &err));
        if (schedule->resumes)
            resume_from_file(s, &states[1]);
    }
    for (size_t i = 0; i < 3; i++)
        gander_state_free(states[i]);
    return logits;
}

/* Rounding can tip a router to another expert, and that error swamps all others from there on. So
 * where results may differ, the routers are given the logits that they had in the reference, and
 * indexers their choices. */
typedef struct Pinned {
    float values[MOST_PINNED];
    size_t count;
    bool replaying;
} Pinned;

/* RWKV's first token has an empty state, so each head's norm leaves only the sign of one sum, its
 * bonus. BF16 can tip that sign too, so with AMX the first token's bonus is also the reference's.
 */
typedef struct Routes {
    Pinned routers, blocks, first_bonus, faint_heads;
} Routes;

static bool pin(Pinned *pinned, float *values, size_t count)
{
    if (pinned->count + count > MOST_PINNED)
        return false;
    float *kept = pinned->values + pinned->count;
    memcpy(pinned->replaying ? values : kept, pinned->replaying ? kept : values,
           count * sizeof *kept);
    pinned->count += count;
    return true;
}

static bool pin_router(void *user, const gander_activation *activation)
{
    const gander_tensor *t = &activation->tensor;
    return pin(user, t->data, t->shape[0] * t->shape[1]);
}

static bool pin_first_bonus(void *user, const gander_activation *activation)
{
    const gander_tensor *t = &activation->tensor;
    return pin(user, t->data, t->shape[1] * t->shape[2]);
}

/* While a state holds few tokens, a head's terms can nearly cancel, and its norm then magnifies any
 * rounding in the same way. This pins the results that are under a tenth of the usual size. */
static bool pin_faint_heads(void *user, const gander_activation *activation)
{
    Pinned *pinned = user;
    const gander_tensor *t = &activation->tensor;
    size_t size = t->shape[2], count = t->shape[0] * t->shape[1] * size;
    if (!pinned->replaying)
        return pin(pinned, t->data, count);
    const float *kept = pinned->values + pinned->count;
    double mean_square = 0;
    for (size_t i = 0; i < count; i++)
        mean_square += (double)kept[i] * kept[i] / (double)count;
    for (size_t head = 0; head < count; head += size) {
        double own = 0;
        for (size_t i = head; i < head + size; i++)
            own += (double)kept[i] * kept[i] / (double)size;
        if (own < mean_square / 100)
            memcpy((float *)t->data + head, kept + head, size * sizeof *kept);
    }
    pinned->count += count;
    return true;
}

static bool rounds_to_bf16(const Session *s)
{
    const char *isa = gander_model_describe(s->model)->isa;
    return isa && strcmp(isa, "amx") == 0;
}

/* The first run records the routes, and later ones follow them. */
static float *run_on_routes(const Session *s, Routes *routes)
{
    gander_status status =
        gander_hook_add(s->runner, "*.hook_router_logits", pin_router, &routes->routers, NULL);
    assert_true(status == GANDER_OK || status == GANDER_ERROR_NOT_FOUND);
    status = gander_hook_add(s->runner, "*.hook_chosen_blocks", pin_router, &routes->blocks, NULL);
    assert_true(status == GANDER_OK || status == GANDER_ERROR_NOT_FOUND);
    if (!routes->first_bonus.replaying || rounds_to_bf16(s))
        status =
            gander_hook_add(s->runner, "*.hook_bonus", pin_first_bonus, &routes->first_bonus, NULL);
    assert_true(status == GANDER_OK || status == GANDER_ERROR_NOT_FOUND);
    if (!routes->faint_heads.replaying || rounds_to_bf16(s))
        status = gander_hook_add(s->runner, "*.hook_recurrence_out", pin_faint_heads,
                                 &routes->faint_heads, NULL);
    assert_true(status == GANDER_OK || status == GANDER_ERROR_NOT_FOUND);
    routes->blocks.count = 0;
    routes->routers.count = routes->first_bonus.count = routes->faint_heads.count = 0;
    float *logits = run(s, &whole);
    routes->routers.replaying = routes->first_bonus.replaying = routes->faint_heads.replaying =
        true;
    routes->blocks.replaying = true;
    gander_hooks_clear(s->runner);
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

typedef struct Row {
    const char *architecture, *type, *path, *gpu;
    float *reference;
    Routes routes;
    double rounding, bf16_rounding; /* The NMSE that 8-bit weights cause, and BF16 ones. */
    bool has_latent, has_experts;
    size_t failures;
} Row;

static void print_error_cell(Row *row, double error, double bound)
{
    bool passes = error < bound;
    printf(" %8.1e%c", error, passes ? ' ' : '!');
    row->failures += !passes;
}

/* The CPU promises the same bits, and other devices a tolerance. */
static bool promises_bits(const Session *s)
{
    const gander_model_info *info = gander_model_describe(s->model);
    return info->isa && !info->placement;
}

static void compare_schedule(Row *row, const Session *s, const Schedule *schedule,
                             const float *alone, double bound)
{
    float *logits = run(s, schedule);
    bool promised = promises_bits(s);
    if (memcmp(logits, alone, TOKENS * s->vocabulary * sizeof *logits) == 0)
        printf(" %8s ", "same");
    else
        print_error_cell(row, nmse(logits, alone, TOKENS * s->vocabulary), promised ? 0 : bound);
    free(logits);
}

static void check_setup(Row *row, gander_model_options options)
{
    static const char *const forms[] = {"", "latent", "expanded"};
    const char *way = options.isa              ? options.isa
                      : options.split          ? "and cpu"
                      : options.prefill_device ? "prefill"
                      : options.cpu_experts    ? "experts"
                                               : "";
    printf("%-10s %-7s %-7s %-9s %-8s", row->architecture, row->type,
           row->gpu ? row->gpu : options.device, way, forms[options.mla]);
    options.precision = GANDER_PRECISION_EXACT;
    Session s = open_session(row->path, options);
    float *logits = run(&s, &whole);
    print_error_cell(row, nmse(logits, row->reference, TOKENS * s.vocabulary), EXACT_BOUND);
    free(logits);
    close_session(&s);

    options.precision = GANDER_PRECISION_FAST;
    s = open_session(row->path, options);
    logits = run_on_routes(&s, &row->routes);
    bool quantised = !strchr("FB", *row->type);
    double bound = quantised            ? ROUNDING_MULTIPLE * row->rounding
                   : rounds_to_bf16(&s) ? ROUNDING_MULTIPLE * row->bf16_rounding
                                        : FLOAT_BOUND;
    print_error_cell(row, nmse(logits, row->reference, TOKENS * s.vocabulary), bound);
    free(logits);
    if (!promises_bits(&s)) { /* Rounding could tip a router, and a schedule cannot pin it. */
        close_session(&s);
        options.precision = GANDER_PRECISION_EXACT;
        s = open_session(row->path, options);
        bound = EXACT_BOUND;
    }
    logits = run(&s, &whole);
    compare_schedule(row, &s, &pieces, logits, bound);
    compare_schedule(row, &s, &ragged, logits, bound);
    compare_schedule(row, &s, &resumed, logits, bound);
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
#ifdef ONLY_ISA
    if (strcmp(device, "cpu") == 0)
        check_forms(row, device, ONLY_ISA);
#else
    if (strcmp(device, "cpu") == 0)
        for (size_t i = 0; gander_cpu_isa(i); i++)
            check_forms(row, device, gander_cpu_isa(i));
    else if (strcmp(device, "ref") != 0 || strcmp(row->type, "F32") == 0) /* It has one path. */
        check_forms(row, device, NULL);
#endif
}

/* A GPU has one form of latent attention. */
static void check_gpu(Row *row)
{
    check_setup(row, (gander_model_options){.device = row->gpu});
    if (strcmp(row->type, "F32") != 0)
        return;
    char list[64];
    snprintf(list, sizeof list, "%s,cpu", row->gpu);
    check_setup(row, (gander_model_options){.device = list, .split = "1,1"});
    check_setup(row, (gander_model_options){.device = "cpu", .prefill_device = row->gpu});
    if (row->has_experts)
        check_setup(row, (gander_model_options){.device = row->gpu, .cpu_experts = true});
}

static Session open_reference(const char *path, const char *type)
{
    return open_session(
        path,
        (gander_model_options){.device = "ref", .type = type, .precision = GANDER_PRECISION_EXACT});
}

static void make_model(Row *row, const char *type)
{
    gander_dummy_options options = {sizeof options, type};
    OK(gander_dummy(row->architecture, row->path, &options, &err));
    Session ref = open_reference(row->path, NULL);
    char *plan;
    OK(gander_model_plan(ref.model, &plan, &err));
    row->has_latent = strstr(plan, "latent_attention");
    row->has_experts = strstr(plan, "experts");
    gander_free(plan);
    row->type = type;
    row->routes = (Routes){0};
    free(row->reference);
    row->reference = run_on_routes(&ref, &row->routes);
    close_session(&ref);
}

static double cost_of_type(Row *row, const char *type)
{
    Session ref = open_reference(row->path, type);
    float *logits = run_on_routes(&ref, &row->routes);
    double cost = nmse(logits, row->reference, TOKENS * ref.vocabulary);
    free(logits);
    close_session(&ref);
    return cost;
}

static void measure_rounding(Row *row)
{
    make_model(row, "F32");
    row->rounding = cost_of_type(row, "Q8_0");
    row->bf16_rounding = cost_of_type(row, "BF16");
    printf("%-10s 8-bit weights cost %.1e, and BF16 ones %.1e\n", row->architecture, row->rounding,
           row->bf16_rounding);
}

typedef struct Request {
    const char *path, *gpu;
    char **types; /* None is all. */
} Request;

static bool is_requested(const Request *r, const char *type)
{
    bool named = !r->types[0];
    for (char **name = r->types; *name; name++)
        named |= strcasecmp(*name, type) == 0;
    return named;
}

static size_t check_architecture(const char *architecture, const Request *r)
{
    Row row = {architecture, .path = r->path, r->gpu};
    size_t n_types = 0;
    for (size_t t = 0; gander_type_name(t); t++) {
        if (!is_requested(r, gander_type_name(t)))
            continue;
        n_types++;
        if (!may_start_case())
            continue;
        if (!row.reference)
            measure_rounding(&row);
        make_model(&row, gander_type_name(t));
        if (r->gpu)
            check_gpu(&row);
        for (size_t i = 0; !r->gpu && gander_device_name(i); i++)
            check_device(&row, gander_device_name(i));
    }
    free(row.reference);
    assert_true(n_types > 0);
    return row.failures;
}

static void test_the_matrix(void **request)
{
    size_t failures = 0;
    printf("%-10s %-7s %-7s %-9s %-8s %8s  %8s  %8s  %8s  %8s\n", "model", "type", "device", "isa",
           "mla", "exact", "fast", "pieces", "batch", "resumed");
    for (size_t a = 0; gander_architecture_name(a); a++)
        failures += check_architecture(gander_architecture_name(a), *request);
    tell_cases_run();
    fflush(stdout);
    if (failures)
        fail_msg("%zu cells, marked with !, are beyond their bounds", failures);
}

int main(int argc, char **argv)
{
    char path[] = "matrix-XXXXXX.gguf";
    int fd = mkstemps(path, strlen(".gguf"));
    if (fd < 0 || close(fd) != 0)
        return 1;
    Request request = {path, argv[1], argv + (argc > 1 ? 2 : 1)};
#ifdef ONLY_TYPES
    request.types = (char *[]){ONLY_TYPES, NULL};
#endif
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(test_the_matrix, &request)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
