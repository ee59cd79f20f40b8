#include "cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_TOKENS = 256 };

typedef struct Reply {
    const Arguments *arguments;
    const Sequence *sequence;
    int status;
    gander_usage usage;
    gander_state *state;
    /* What --json prints at the end. */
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

static int show_piece(Reply *reply, const gander_piece *piece)
{
    const Arguments *a = reply->arguments;
    if (a->json)
        return keep_piece(reply, piece);
    if (gander_model_tokenizer(reply->sequence->model, NULL))
        print_text(stdout, piece->text, piece->length);
    else
        printf("%s%d", reply->n_tokens ? "," : "", piece->token);
    return flush_output();
}

static void show_progress(const Reply *reply)
{
    const Arguments *a = reply->arguments;
    const gander_usage *usage = &reply->usage;
    gander_progress bar = progress_bar();
    bar.report(bar.user, "reading the prompt", usage->read_tokens, usage->prompt_tokens);
    if (usage->read_tokens == usage->prompt_tokens && !a->json && a->prompt &&
        isatty(STDOUT_FILENO)) { /* So that the two read as one text. */
        fputs("\033[2m", stdout);
        print_text(stdout, reply->sequence->prompt.text, reply->sequence->prompt.length);
        fputs("\033[0m", stdout);
    }
}

static bool listen(void *user, const gander_event *event)
{
    Reply *reply = user;
    reply->usage = *event->usage;
    if (event->kind == GANDER_EVENT_PROGRESS) {
        show_progress(reply);
    } else if (event->kind == GANDER_EVENT_TOKEN) {
        reply->finish = event->piece->finish;
        reply->status = show_piece(reply, event->piece);
        reply->n_tokens += !reply->status;
    } else if (event->kind == GANDER_EVENT_END) {
        reply->state = event->state;
        bool has_begun = reply->n_tokens > 0; /* Then an interrupted reply is still shown. */
        if (event->error && !reply->status &&
            !(has_begun && event->error->status == GANDER_ERROR_CANCELLED))
            reply->status = report(event->error);
    }
    return !reply->status && !interrupted();
}

static int save(const Arguments *a, const Reply *reply)
{
    size_t given = gander_state_position(reply->sequence->state) + reply->usage.prompt_tokens;
    if (gander_state_position(reply->state) < given + reply->n_tokens)
        warning("the context is full, so %s lacks the last token", a->save_state);
    return save_state(a, reply->state);
}

static int conclude(const Arguments *a, const Reply *reply)
{
    const gander_usage *usage = &reply->usage;
    if (a->json)
        print_json(reply, usage->prompt_tokens);
    else
        putchar('\n');
    int status = flush_output();
    if (status || (reply->state && (status = save(a, reply))) || !reply->finish)
        return status ? status : failure("interrupted");
    if (reply->finish == GANDER_FINISH_CONTEXT)
        fputs("[the context is full; --context raises it, and --context-shift goes on]\n", stderr);
    if (isatty(STDERR_FILENO) && reply->n_tokens > 1)
        fprintf(stderr,
                "[prompt: %zu tokens, %.1f/s; reply: %zu tokens, %.1f/s, %zu of them drafted]\n",
                usage->prompt_tokens, (double)usage->prompt_tokens / usage->prompt_seconds,
                reply->n_tokens, (double)(reply->n_tokens - 1) / usage->reply_seconds,
                usage->accepted_tokens);
    return 0;
}

static int generate(const Arguments *a, const Sequence *s, const gander_sampling *sampling,
                    const gander_grammar *grammar)
{
    gander_generate_options options = {
        .size = sizeof options,
        .max_tokens = a->n_tokens < 0 ? 0 : size_or(a->n_tokens, DEFAULT_TOKENS),
        .sampling = sampling,
        .stops = a->stops.items,
        .n_stops = a->stops.count,
        .ignore_eos = a->ignore_eos,
        .logprobs = a->json,
        .grammar = grammar,
    };
    Reply reply = {a, s, .finish = a->n_tokens == 0 ? GANDER_FINISH_LENGTH : GANDER_FINISH_NONE};
    gander_request request = {
        .size = sizeof request,
        .tokens = s->prompt.tokens,
        .n_tokens = s->prompt.n_tokens,
        .generate = &options,
        .listener = listen,
        .user = &reply,
        .start = a->load_state ? s->state : NULL,
        .prompt_only = a->n_tokens == 0,
        .keep_state = a->save_state,
    };
    gander_scheduler_options alone = {sizeof alone, .no_cache = true, .no_drafts = a->no_draft};
    gander_scheduler *scheduler;
    gander_error err;
    if (gander_scheduler_create(s->runner, &alone, &scheduler, &err) ||
        gander_scheduler_submit(scheduler, &request, NULL, &err))
        reply.status = report(&err);
    while (!reply.status && gander_scheduler_step(scheduler))
        continue;
    gander_scheduler_free(scheduler);
    int status = reply.status ? reply.status : conclude(a, &reply);
    gander_state_free(reply.state);
    free(reply.tokens);
    free(reply.logprobs);
    free(reply.text);
    return status;
}

static int run(const Arguments *a)
{
    if (is_batch(a))
        return run_batch(a);
    Choices choices;
    Sequence s = {0};
    gander_grammar *grammar = NULL;
    int status = choices_read(a, &choices);
    status = status ? status : read_grammar(a, &grammar);
    if (!status && !(status = sequence_open(a, GANDER_TOKENIZER_WANTED, &s))) {
        gander_sampling sampling = choose_sampling(a, &choices, s.model);
        status = generate(a, &s, &sampling, grammar);
    }
    sequence_close(&s);
    gander_grammar_free(grammar);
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
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON |
        TAKES_SAMPLING | FOR_RUN,
    run,
};
