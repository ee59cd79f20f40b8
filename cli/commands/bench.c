/* Times prefill and decode as llama-bench does: warm, on random ids, each from `depth` tokens, with
 * logits only for a prompt's last token and no sampling. */
#include "cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WARMING_TOKENS = 24 }; /* In which the scheduler learns what a draft costs. */

typedef struct Bench {
    gander_model *description; /* The model without its weights. */
    gander_model *model;
    gander_runner *runner;
    gander_input *inputs;
    gander_state **starts; /* Each sequence at `depth`, if that is above 0. */
    int32_t *tokens;       /* `longest` for each sequence. */
    double *seconds;       /* Of each run. */
    size_t prompt_tokens, new_tokens, batch, depth, repeat, longest;
    const char *prefill_device;
    bool drafts; /* Then decode goes through the scheduler. */
    gander_scheduler *scheduler;
    float acceptance; /* NAN unless it is forced. */
    size_t n_generated, n_drafted, n_accepted;
    FILE *profile;           /* Where it goes, if one is wanted. */
    double total, accounted; /* The seconds of the profiled run. */
    gander_error err;
} Bench;

typedef struct Results {
    double prefill_tps, decode_tps;
    gander_limits limits;
    double prefill_share, decode_share;
} Results;

/* Feeds `count` tokens to every sequence, `stride` of each to a step. */
static bool feed(Bench *b, size_t count, size_t stride, bool logits_each_step)
{
    for (size_t done = 0; done < count; done += stride) {
        for (size_t i = 0; i < b->batch; i++) {
            b->inputs[i].tokens = b->tokens + i * b->longest + done;
            b->inputs[i].n_tokens = count - done < stride ? count - done : stride;
            b->inputs[i].skip_logits = !logits_each_step && done + stride < count;
        }
        if (interrupted() || gander_step(b->runner, b->inputs, b->batch, &b->err))
            return false;
    }
    return true;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_share(void *bench, const char *operation, double seconds)
{
    Bench *b = bench;
    fprintf(b->profile, "  %-36s %9.2f ms %5.1f%%\n", operation, 1e3 * seconds,
            100 * seconds / b->total);
    b->accounted += seconds;
}

/* Brings each sequence to `depth`: by prefill the first time, and from a fork afterwards. A fork is
 * in host memory. So on a GPU it is taken one token early, and that token's step moves it to the
 * device. */
static bool return_to_depth(Bench *b)
{
    bool reached = b->depth && b->starts[0];
    size_t short_by = b->depth && gander_model_describe(b->model)->placement;
    for (size_t i = 0; i < b->batch; i++) {
        gander_state **state = &b->inputs[i].state;
        if (!reached) {
            gander_state_reset(*state);
            continue;
        }
        gander_state_free(*state);
        if (gander_state_fork(b->starts[i], state, &b->err))
            return false;
    }
    if (!reached && !feed(b, b->depth - short_by, gander_model_describe(b->model)->chunk, false))
        return false;
    for (size_t i = 0; !reached && b->depth && i < b->batch; i++)
        if (gander_state_fork(b->inputs[i].state, &b->starts[i], &b->err))
            return false;
    return feed(b, short_by, 1, true);
}

static bool time_run(Bench *b, size_t count, bool decode, bool profiled, double *seconds)
{
    size_t chunk = gander_model_describe(b->description)->chunk;
    if (!return_to_depth(b) || (profiled && gander_profile_start(b->runner, &b->err)))
        return false;
    double start = seconds_now();
    bool fed = feed(b, count, decode ? 1 : chunk, decode);
    *seconds = seconds_now() - start;
    return fed;
}

static bool count_reply(void *bench, const gander_event *event)
{
    Bench *b = bench;
    b->n_generated += event->kind == GANDER_EVENT_TOKEN;
    if (event->kind == GANDER_EVENT_END) {
        b->n_drafted += event->usage->drafted_tokens;
        b->n_accepted += event->usage->accepted_tokens;
        b->err = event->error ? *event->error : b->err;
    }
    return !interrupted();
}

/* Times greedy replies, with the drafts and rewinds that the scheduler chooses. Each has a prompt
 * of one token, whose step is not timed. */
static bool time_drafted_run(Bench *b, size_t count, double *seconds)
{
    gander_sampling greedy = {sizeof greedy};
    gander_generate_options options = {sizeof options, .max_tokens = count + 1, .sampling = &greedy,
                                       .ignore_eos = true};
    if (!return_to_depth(b))
        return false;
    for (size_t i = 0; i < b->batch; i++) {
        gander_request request = {sizeof request,
                                  .tokens = b->tokens + i * b->longest,
                                  .n_tokens = 1,
                                  .generate = &options,
                                  .listener = count_reply,
                                  .user = b,
                                  .start = b->inputs[i].state};
        if (gander_scheduler_submit(b->scheduler, &request, NULL, &b->err))
            return false;
    }
    b->n_generated = 0;
    while (b->n_generated < b->batch && gander_scheduler_step(b->scheduler))
        continue;
    double start = seconds_now();
    while (gander_scheduler_step(b->scheduler))
        continue;
    *seconds = seconds_now() - start;
    if (!b->err.status && !interrupted() && b->n_generated < b->batch * (count + 1))
        error_set(&b->err, GANDER_ERROR_CONTEXT,
                  "the context is too short for %zu new tokens; raise --context", count);
    return !b->err.status && !interrupted();
}

/* Prints a GPU's counts for each step. Decode leaves out a sequence's first step, which allocates
 * its memory. */
static bool count_work(Bench *b, size_t count, bool decode)
{
    const gander_model_info *info = gander_model_describe(b->model);
    size_t stride = decode ? 1 : info->chunk, n_steps = (count + stride - 1) / stride;
    gander_counts before = {sizeof before}, after = before;
    if (!return_to_depth(b) || !feed(b, decode, 1, true))
        return false;
    gander_model_counts(b->model, &before);
    if (!feed(b, count, stride, decode))
        return false;
    gander_model_counts(b->model, &after);
    const struct {
        const char *name;
        double total;
    } rows[] = {
        {"dispatches", (double)(after.dispatches - before.dispatches)},
        {"dispatches per layer",
         (double)(after.dispatches - before.dispatches) / (double)info->layers},
        {"submits", (double)(after.submits - before.submits)},
        {"lists recorded", (double)(after.recordings - before.recordings)},
        {"allocations", (double)(after.allocations - before.allocations)},
        {"bytes to the device", (double)(after.bytes_to_device - before.bytes_to_device)},
        {"bytes from the device", (double)(after.bytes_from_device - before.bytes_from_device)},
    };
    erase_progress();
    fprintf(b->profile, "%s of %zu tokens, for each step\n", decode ? "decode" : "prefill", count);
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        fprintf(b->profile, "  %-36s %9.2f\n", rows[i].name, rows[i].total / (double)n_steps);
    fprintf(b->profile, "  %-36s %9.2f\n", "MiB of device memory",
            (double)after.memory / (1 << 20));
    fprintf(b->profile, "  %-36s %9.2f\n", "largest dispatch yet, M products",
            (double)after.largest_dispatch / 1e6);
    return true;
}

/* Profiles in a separate run, since timing each operation slows it. */
static bool profile(Bench *b, size_t count, bool decode)
{
    if (!time_run(b, count, decode, true, &b->total))
        return false;
    erase_progress();
    fprintf(b->profile, "%s of %zu tokens, by operation\n", decode ? "decode" : "prefill", count);
    b->accounted = 0;
    if (gander_profile_stop(b->runner, print_share, b, &b->err))
        return false;
    print_share(b, "waiting, and the rest", b->total - b->accounted);
    return true;
}

static bool measure(Bench *b, size_t count, bool decode, double *tokens_per_second)
{
    size_t stride = decode ? 1 : gander_model_describe(b->description)->chunk;
    if (count == 0)
        return true;
    bool drafts = decode && b->drafts;
    if (drafts ? !time_drafted_run(b, min_size(count, WARMING_TOKENS), b->seconds)
               : !feed(b, min_size(count, stride), stride, decode)) /* Warms up. */
        return false;
    b->n_drafted = b->n_accepted = 0;
    for (size_t run = 0; run < b->repeat; run++)
        if (drafts ? !time_drafted_run(b, count, &b->seconds[run])
                   : !time_run(b, count, decode, false, &b->seconds[run]))
            return false;
    bool on_gpu = gander_model_describe(b->model)->placement;
    if (b->profile && !(on_gpu ? count_work : profile)(b, count, decode))
        return false;
    for (size_t i = 0; i < b->batch; i++)
        gander_state_reset(b->inputs[i].state);
    qsort(b->seconds, b->repeat, sizeof *b->seconds, compare_doubles);
    double median = (b->seconds[(b->repeat - 1) / 2] + b->seconds[b->repeat / 2]) / 2;
    *tokens_per_second = (double)(count * b->batch) / median;
    return true;
}

/* A decode step reads the weights and each sequence's cache, and reads and writes each state. */
static void compute_shares(const Bench *b, Results *r)
{
    const gander_model_info *info = gander_model_describe(b->description);
    size_t length = b->depth + b->new_tokens / 2;
    uint64_t cached =
        length * info->cache_bytes_per_token +
        (length < info->window ? info->window_bytes / info->window * length : info->window_bytes);
    double token_bytes = (double)info->decode_weight_bytes / (double)b->batch +
                         (double)(2 * info->state_bytes + cached);
    r->decode_share = r->decode_tps * token_bytes / r->limits.bytes_per_second;
    r->prefill_share =
        r->prefill_tps * 2 * (double)info->layer_parameters / r->limits.operations_per_second;
}

static void print_json(const Bench *b, const Results *r)
{
    const gander_model_info *info = gander_model_describe(b->description);
    printf("{\"architecture\": \"%s\", \"type\": \"%s\", \"device\": \"%s\", \"isa\": \"%s\", "
           "\"threads\": %zu, \"batch\": %zu, \"depth\": %zu, \"prompt_tokens\": %zu, "
           "\"new_tokens\": %zu, \"prefill_tps\": %.3f, \"decode_tps\": %.3f",
           info->architecture, info->type, info->device, info->isa ? info->isa : "", info->threads,
           b->batch, b->depth, b->prompt_tokens, b->new_tokens, r->prefill_tps, r->decode_tps);
    if (b->prefill_device)
        printf(", \"prefill_device\": \"%s\"", b->prefill_device);
    if (b->drafts)
        printf(", \"drafted_tokens\": %zu, \"accepted_tokens\": %zu", b->n_drafted, b->n_accepted);
    if (!isnan(b->acceptance))
        printf(", \"forced_acceptance\": %g", b->acceptance);
    if (r->limits.instructions)
        printf(", \"instructions\": \"%s\", \"peak_gops\": %.1f, \"bandwidth_gbps\": %.2f, "
               "\"prefill_share\": %.4f, \"decode_share\": %.4f",
               r->limits.instructions, r->limits.operations_per_second / 1e9,
               r->limits.bytes_per_second / 1e9, r->prefill_share, r->decode_share);
    puts("}");
}

static void print_table(const Bench *b, const Results *r)
{
    const gander_model_info *info = gander_model_describe(b->description);
    printf("%s %s on %s%s%s", info->architecture, info->type, info->device, info->isa ? " " : "",
           info->isa ? info->isa : "");
    if (b->prefill_device)
        printf(", with prompts on %s", b->prefill_device);
    printf("; threads %zu, batch %zu, depth %zu\n", info->threads, b->batch, b->depth);
    printf("prefill %5zu tokens %9.1f tokens/s", b->prompt_tokens, r->prefill_tps);
    if (r->limits.instructions)
        printf("  %3.0f%% of the arithmetic peak, %.0f GOPS (%s)", 100 * r->prefill_share,
               r->limits.operations_per_second / 1e9, r->limits.instructions);
    printf("\ndecode  %5zu tokens %9.1f tokens/s", b->new_tokens, r->decode_tps);
    if (r->limits.instructions)
        printf("  %3.0f%% of the memory bandwidth, %.1f GB/s", 100 * r->decode_share,
               r->limits.bytes_per_second / 1e9);
    putchar('\n');
    if (b->drafts)
        printf("drafts  %5zu tokens, of which %zu were accepted\n", b->n_drafted, b->n_accepted);
    if (!isnan(b->acceptance))
        printf("        acceptance was forced, with a chance of %g for each token\n",
               b->acceptance);
}

static int time_sequences(Bench *b, Results *r)
{
    const gander_model_info *info = gander_model_describe(b->description);
    print_placement(b->model);
    uint64_t random = 1;
    for (size_t i = 0; i < b->batch * b->longest; i++) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        b->tokens[i] = (int32_t)((random >> 33) % info->vocabulary);
    }
    for (size_t i = 0; i < b->batch; i++) {
        b->inputs[i].size = sizeof *b->inputs;
        if (gander_state_create(b->model, &b->inputs[i].state, &b->err))
            return report(&b->err);
    }
    if (!measure(b, b->prompt_tokens, false, &r->prefill_tps) ||
        !measure(b, b->new_tokens, true, &r->decode_tps))
        return report(&b->err);
    return 0;
}

static int time_model(const Arguments *a, const gander_model_options *options, Bench *b, Results *r)
{
    b->inputs = arena_alloc(a->arena, b->batch, sizeof *b->inputs);
    b->starts = arena_alloc(a->arena, b->batch, sizeof(gander_state *));
    b->tokens = arena_alloc(a->arena, b->batch * b->longest, sizeof *b->tokens);
    b->seconds = arena_alloc(a->arena, b->repeat, sizeof *b->seconds);
    if (!b->inputs || !b->starts || !b->tokens || !b->seconds)
        return out_of_memory();
    gander_scheduler_options drafting = {sizeof drafting, .max_running = b->batch, .no_cache = true,
                                         .forced_acceptance =
                                             isnan(b->acceptance) ? NULL : &b->acceptance};
    bool failed =
        gander_model_load(a->model, options, &b->model, &b->err) ||
        gander_runner_create(b->model, &b->runner, &b->err) ||
        (b->drafts && gander_scheduler_create(b->runner, &drafting, &b->scheduler, &b->err));
    int status = failed ? report(&b->err) : time_sequences(b, r);
    gander_scheduler_free(b->scheduler);
    for (size_t i = 0; i < b->batch; i++) {
        gander_state_free(b->inputs[i].state);
        gander_state_free(b->starts[i]);
    }
    gander_runner_free(b->runner);
    gander_model_free(b->model);
    return status;
}

/* This runs after the weights are freed, so that there is memory for a buffer larger than the CPU's
 * caches. */
static void measure_limits(Bench *b, Results *r)
{
    gander_status status = gander_measure_limits(b->description, &r->limits, &b->err);
    if (status == GANDER_OK)
        compute_shares(b, r);
    else if (status != GANDER_ERROR_UNSUPPORTED)
        warning("the machine's limits were not measured: %s", b->err.message);
}

static int bench(const Arguments *a)
{
    Bench b = {
        .prompt_tokens = size_or(a->prompt_tokens, 512),
        .new_tokens = size_or(a->n_tokens, 64),
        .batch = size_or(a->batch, 1),
        .depth = size_or(a->depth, 0),
        .repeat = size_or(a->repeat, 1),
        .prefill_device = a->prefill_device,
        .drafts = a->draft && strcmp(a->draft, "none") != 0,
        .acceptance = (float)a->acceptance,
        .profile = !a->profile ? NULL
                   : a->json   ? stderr
                               : stdout,
    };
    b.longest = b.depth + (b.prompt_tokens > b.new_tokens ? b.prompt_tokens : b.new_tokens) + 2;
    gander_model_options options;
    CHECK(model_options(a, &options));
    if (!b.drafts && !(isnan(a->acceptance) && isnan(a->draft_tokens)))
        return usage_error(a->command, "--acceptance and --draft-tokens need --draft");
    options.draft = a->draft ? a->draft : "none";
    options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    /* The trained context does not limit a benchmark. */
    options.context = options.context ? options.context : b.longest;
    gander_model_options weightless = options;
    weightless.describe_only = true;
    if (gander_model_load(a->model, &weightless, &b.description, &b.err))
        return report(&b.err);
    Results r = {.limits.size = sizeof r.limits};
    int status =
        gander_model_describe(b.description)->has_encoder
            ? failure("bench cannot time an encoder-decoder; `gander run` prints its speeds")
            : time_model(a, &options, &b, &r);
    if (!status && !a->no_limits)
        measure_limits(&b, &r);
    if (!status)
        (a->json ? print_json : print_table)(&b, &r);
    gander_model_free(b.description);
    return status;
}

const Command bench_command = {
    "bench",
    "MODEL [OPTIONS]",
    "Time prefill and decode, against this machine's limits",
    "Speeds are tokens per second, summed over the batch. Prefill is compared with the measured\n"
    "peak of the instructions that it uses, and decode with the measured memory bandwidth.",
    "  gander bench model.gguf\n"
    "  gander bench model.pth --type q4_0 --batch 16 -p 16 -n 32 --json\n"
    "  gander bench qwen3.5.gguf --draft head --acceptance 0.8\n"
    "  gander bench rwkv7-7.2b --random --device vulkan --profile",
    TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON | FOR_BENCH,
    bench,
};
