#include "cli.h"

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
    fputs("{\"tokens\": ", stdout);
    print_json_ids(r->tokens, r->n_tokens);
    fputs(", \"logprobs\": [", stdout);
    for (size_t i = 0; i < r->n_tokens; i++) /* JSON has no infinity. */
        printf("%s%.9g", i ? ", " : "", fmaxf(r->logprobs[i], -1e30f));
    fputs("], \"text\": \"", stdout);
    print_json_text(r->text ? r->text : "", r->length);
    printf("\", \"finish\": \"%s\", \"prompt_tokens\": %zu}\n", finish_name(r->finish),
           prompt_tokens);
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
            print_text(stdout, piece->text, piece->length);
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
        print_text(stdout, s->prompt.text, s->prompt.length);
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
    Choices choices;
    Sequence s = {0};
    int status = choices_read(a, &choices);
    if (!status && !(status = sequence_open(a, GANDER_TOKENIZER_WANTED, &s))) {
        gander_sampling sampling = choose_sampling(a, &choices, s.model);
        status = generate(a, &s, &sampling);
    }
    sequence_close(&s);
    free(choices.biases);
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
    TAKES_TEXT | TAKES_TOKENS | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON |
        TAKES_SAMPLING | FOR_RUN,
    run,
};
