#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_TOKENS = 256 };

/* What --json prints at the end. */
typedef struct Reply {
    int32_t *tokens;
    float *logprobs;
    char *text;
    size_t n_tokens, length, token_capacity, logprob_capacity, text_capacity;
    gander_finish finish;
} Reply;

static bool append(void *array, size_t *capacity, size_t used, const void *bytes, size_t size)
{
    char *data;
    memcpy(&data, array, sizeof data);
    if (!data || used + size > *capacity) {
        size_t larger = 2 * (used + size) + 4096;
        if (!(data = realloc(data, larger)))
            return false;
        memcpy(array, &data, sizeof data);
        *capacity = larger;
    }
    memcpy(data + used, bytes, size);
    return true;
}

static int keep_piece(Reply *r, const gander_piece *piece)
{
    if (!append(&r->tokens, &r->token_capacity, r->n_tokens * sizeof *r->tokens, &piece->token,
                sizeof *r->tokens) ||
        !append(&r->logprobs, &r->logprob_capacity, r->n_tokens * sizeof *r->logprobs,
                &piece->logprob, sizeof *r->logprobs) ||
        !append(&r->text, &r->text_capacity, r->length, piece->text, piece->length))
        return out_of_memory();
    r->length += piece->length;
    return 0;
}

static void print_json(const Reply *r, size_t prompt_tokens)
{
    static const char *const finishes[] = {"interrupted", "eos", "stop", "length", "context"};
    fputs("{\"tokens\": ", stdout);
    print_json_ids(r->tokens, r->n_tokens);
    fputs(", \"logprobs\": [", stdout);
    for (size_t i = 0; i < r->n_tokens; i++) /* JSON has no infinity. */
        printf("%s%.9g", i ? ", " : "", fmaxf(r->logprobs[i], -1e30f));
    fputs("], \"text\": \"", stdout);
    print_json_text(r->text ? r->text : "", r->length);
    printf("\", \"finish\": \"%s\", \"prompt_tokens\": %zu}\n", finishes[r->finish], prompt_tokens);
}

/* A model's control characters must not drive a terminal. A pipe gets every byte. */
static void print_text(const char *text, size_t length)
{
    bool terminal = isatty(STDOUT_FILENO);
    for (const char *c = text; c < text + length; c++)
        putchar(terminal && iscntrl((unsigned char)*c) && !isspace((unsigned char)*c) ? '?' : *c);
}

static int read_choices(const Arguments *a, uint64_t *seed, gander_logit_bias *biases)
{
    *seed = (uint64_t)(now() * 1e9) ^ (uint64_t)getpid() << 40;
    if (a->seed) {
        char *end;
        errno = 0;
        *seed = strtoull(a->seed, &end, 10);
        if (!isdigit((unsigned char)*a->seed) || *end || errno)
            return usage_error("run", "--seed takes a whole number below 2^64, not \"%s\"",
                               a->seed);
    }
    for (size_t i = 0; i < a->biases.count; i++) {
        const char *rest;
        double id, bias;
        if (!parse_number(a->biases.items[i], &rest, &id) || id != floor(id) ||
            fabs(id) > INT32_MAX || *rest != '=' || !parse_number(rest + 1, NULL, &bias))
            return usage_error("run", "--logit-bias takes ID=X, as in 13=-2.5, not \"%s\"",
                               a->biases.items[i]);
        biases[i] = (gander_logit_bias){(int32_t)id, (float)bias};
    }
    return 0;
}

static void override(float *setting, double given)
{
    if (!isnan(given))
        *setting = (float)given;
}

static gander_sampling choose_sampling(const Arguments *a, const gander_model *model)
{
    gander_sampling s = {.size = sizeof s};
    gander_model_sampling(model, &s);
    if (a->temperature == 0) /* Whoever asks for the likeliest token means the model's own. */
        s.presence_penalty = s.frequency_penalty = 0;
    override(&s.temperature, a->temperature);
    override(&s.top_p, a->top_p);
    override(&s.min_p, a->min_p);
    override(&s.presence_penalty, a->presence_penalty);
    override(&s.frequency_penalty, a->frequency_penalty);
    override(&s.penalty_decay, a->penalty_decay);
    s.top_k = a->top_p == 0 ? 1 : (int32_t)size_or(a->top_k, (size_t)s.top_k);
    return s;
}

static int stream(const Arguments *a, const Sequence *s, gander_generator *generator, Reply *reply)
{
    bool has_text = gander_model_tokenizer(s->model, NULL);
    int status = 0;
    for (; !status && !reply->finish && !interrupted(); reply->n_tokens += !status) {
        const gander_piece *piece;
        gander_error err;
        if (gander_generate(generator, &piece, &err))
            return report(&err);
        reply->finish = piece->finish;
        if (a->json)
            status = keep_piece(reply, piece);
        else if (has_text)
            print_text(piece->text, piece->length);
        else
            printf("%s%d", reply->n_tokens ? "," : "", piece->token);
        status = status ? status : flush_output();
    }
    return status;
}

static int continue_prompt(const Arguments *a, const Sequence *s, gander_generator *generator,
                           Reply *reply)
{
    double start = now();
    gander_error err;
    if (sequence_feed_prompt(s, NULL, &err))
        return report(&err);
    double fed = now();
    if (!a->json && a->prompt && isatty(STDOUT_FILENO)) { /* So that the two read as one text. */
        fputs("\033[2m", stdout);
        print_text(s->prompt.text, s->prompt.length);
        fputs("\033[0m", stdout);
    }
    reply->finish = a->n_tokens == 0 ? GANDER_FINISH_LENGTH : GANDER_FINISH_NONE;
    int status = stream(a, s, generator, reply);
    if (status)
        return status;
    if (a->json)
        print_json(reply, s->prompt.n_tokens);
    else
        putchar('\n');
    if ((status = flush_output()) || !reply->finish)
        return status ? status : failure("interrupted");
    if (reply->finish == GANDER_FINISH_CONTEXT)
        fputs("[the context is full; --context raises it, and --context-shift goes on]\n", stderr);
    if (isatty(STDERR_FILENO) && reply->n_tokens > 1)
        fprintf(stderr, "[prompt: %zu tokens, %.1f/s; reply: %zu tokens, %.1f/s]\n",
                s->prompt.n_tokens, (double)s->prompt.n_tokens / (fed - start), reply->n_tokens,
                (double)(reply->n_tokens - 1) / (now() - fed));
    return 0;
}

static int generate(const Arguments *a, const Sequence *s, const gander_sampling *sampling)
{
    gander_generate_options options = {
        .size = sizeof options,
        .max_tokens = a->n_tokens < 0 ? 0 : size_or(a->n_tokens, DEFAULT_TOKENS),
        .sampling = sampling,
        .stops = a->stops.items,
        .n_stops = a->stops.count,
        .ignore_eos = a->ignore_eos,
        .logprobs = a->json,
    };
    gander_generator *generator;
    gander_error err;
    if (gander_generator_create(s->runner, s->state, &options, &generator, &err))
        return report(&err);
    Reply reply = {0};
    int status = continue_prompt(a, s, generator, &reply);
    free(reply.tokens);
    free(reply.logprobs);
    free(reply.text);
    gander_generator_free(generator);
    return status;
}

static int run(const Arguments *a)
{
    gander_logit_bias *biases = calloc(a->biases.count + 1, sizeof *biases);
    if (!biases)
        return out_of_memory();
    uint64_t seed;
    Sequence s = {0};
    int status = read_choices(a, &seed, biases);
    if (!status && !(status = sequence_open(a, GANDER_TOKENIZER_WANTED, &s))) {
        gander_sampling sampling = choose_sampling(a, s.model);
        sampling.seed = seed;
        sampling.biases = biases;
        sampling.n_biases = a->biases.count;
        status = generate(a, &s, &sampling);
    }
    sequence_close(&s);
    free(biases);
    return status;
}

const Command run_command = {
    "run",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) [OPTIONS]",
    "Continue a text, with no chat template",
    "Sampling follows the model's own files unless set here; `gander info` shows how.\n"
    "--json prints the new tokens, their log-probabilities and the text.",
    "  gander run fla-hub/rwkv7-0.4B-g1 -p \"The goose is\" --type q8_0\n"
    "  gander run model.gguf -f story.txt -n 500 --temperature 0.8 --seed 1\n"
    "  gander run model.pth --tokens 1,2,3 -n 8 --temperature 0 --json",
    TAKES_TEXT | TAKES_TOKENS | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON | FOR_RUN,
    run,
};
