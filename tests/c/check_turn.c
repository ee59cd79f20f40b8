/* Turns through the API, for test_turns.py: a line of JSON in, and a line of JSON out.
 *
 * In: "request", as text; "thinking"; "time"; and a reply, as "pieces" of [token, text].
 * It is cut off unless it "ends", and with "streams" its calls are given as they grow.
 * With "scarce", each allocation is made to fail in turn. Given a whole model, each prompt is also
 * computed; with "idle" the next turn is prepared, and with a "seed" the model writes the reply. */
#include "base/json_text.h"
#include "gander/gander.h"
#include "scarce_memory.h"

#include <stdio.h>
#include <time.h>

static gander_error err;
static gander_tokenizer *tokenizer;
static gander_template *chat_template;
static gander_model *model;
static gander_runner *runner;
static gander_scheduler *scheduler;
static time_t clock_shows;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's is reserved. */
time_t time(time_t *out)
{
    return out ? *out = clock_shows : clock_shows;
}

static int64_t integer(json_object *order, const char *key)
{
    return json_object_get_int64(json_member(order, key));
}

static void put_number(TextBuffer *out, const char *before, size_t number)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%zu, ", number);
    append_string(out, before);
    append_string(out, digits);
}

static void put_string(TextBuffer *out, const char *before, Text text)
{
    append_string(out, before);
    json_write_string(out, text);
    append_string(out, ", ");
}

static void end_list(TextBuffer *out)
{
    json_write_end(out, ']');
    append_string(out, ", ");
}

static void put_prompt(TextBuffer *out, const gander_turn_prompt *prompt)
{
    append_string(out, "\"tokens\": [");
    for (size_t i = 0; i < prompt->n_tokens; i++)
        put_number(out, "", (size_t)prompt->tokens[i]);
    end_list(out);
    append_string(out, "\"branches\": [");
    for (size_t i = 0; i < prompt->n_branches; i++)
        put_number(out, "", prompt->branches[i]);
    end_list(out);
    append_string(out, "\"stops\": [");
    for (size_t i = 0; i < prompt->n_stops; i++)
        put_string(out, "", text_of(prompt->stops[i]));
    end_list(out);
    put_number(out, "\"keep\": ", prompt->context_keep);
    put_number(out, "\"has_grammar\": ", prompt->grammar != NULL);
}

typedef struct Reading {
    gander_turn *turn;
    TextBuffer *out;
    size_t n_pieces, n_computed;
    gander_status status;
} Reading;

/* Each delta is [kind, text, call, id, how many pieces had been read]. */
static gander_status read_piece(Reading *r, const gander_piece *piece)
{
    TRY(gander_turn_read(r->turn, piece, &err));
    r->n_pieces++;
    for (const gander_delta *delta; (delta = gander_turn_next(r->turn));) {
        put_number(r->out, "[", delta->kind);
        put_string(r->out, "", (Text){delta->text, delta->length + 1});
        put_number(r->out, "", delta->call);
        put_string(r->out, "", text_of(delta->call_id ? delta->call_id : ""));
        put_number(r->out, "", r->n_pieces);
        end_list(r->out);
    }
    return GANDER_OK;
}

static bool listen_to(void *reading, const gander_event *event)
{
    Reading *r = reading;
    r->n_computed = event->usage->prompt_tokens - event->usage->reused_tokens;
    if (event->kind == GANDER_EVENT_TOKEN)
        r->status = read_piece(r, event->piece);
    if (event->error)
        r->status = (err = *event->error).status;
    return r->status == GANDER_OK;
}

static void finish_work(void)
{
    while (gander_scheduler_step(scheduler))
        continue;
}

static gander_status compute(Reading *r, uint64_t seed)
{
    const gander_turn_prompt *p = gander_turn_describe(r->turn);
    gander_sampling sampling = {sizeof sampling, .temperature = 1, .seed = seed};
    gander_generate_options generate = {sizeof generate,    1000,       &sampling,
                                        p->stops,           p->n_stops, .grammar = p->grammar,
                                        .force_close = true};
    gander_request request = {sizeof request,
                              p->tokens,
                              p->n_tokens,
                              &generate,
                              listen_to,
                              r,
                              .branches = p->branches,
                              .n_branches = p->n_branches,
                              .prompt_only = seed == 0};
    TRY(gander_scheduler_submit(scheduler, &request, NULL, &err));
    finish_work();
    return r->status;
}

static gander_status put_reply(Reading *r, json_object *order)
{
    json_object *pieces = json_member(order, "pieces");
    append_string(r->out, "\"deltas\": [");
    if (scheduler && !json_member(order, "scarce"))
        TRY(compute(r, (uint64_t)integer(order, "seed")));
    for (size_t i = 0; i < json_object_array_length(pieces); i++) {
        json_object *given = json_object_array_get_idx(pieces, i);
        Text text = json_string_text(json_object_array_get_idx(given, 1));
        int32_t token = json_object_get_int(json_object_array_get_idx(given, 0));
        TRY(read_piece(r, &(gander_piece){token, .text = text.bytes, .length = text.length}));
    }
    gander_piece end = {-1, .finish = GANDER_FINISH_EOS};
    TRY(read_piece(r, json_member_bool(order, "ends", false) ? &end : NULL));
    end_list(r->out);
    put_number(r->out, "\"computed\": ", r->n_computed);
    bool idles = json_member_bool(order, "idle", false);
    return idles ? gander_turn_prepare_next(r->turn, scheduler, &err) : GANDER_OK;
}

static gander_status take_turn(gander_assistant *assistant, json_object *order, TextBuffer *out)
{
    Text request = json_string_text(json_member(order, "request"));
    gander_turn_options options = {sizeof options,
                                   request.bytes,
                                   request.length,
                                   (gander_thinking)integer(order, "thinking"),
                                   json_member_bool(order, "count_only", false),
                                   .api = (gander_chat_api)integer(order, "api"),
                                   .streams_calls = json_member_bool(order, "streams", false)};
    clock_shows = (time_t)integer(order, "time");
    gander_turn *turn;
    TRY(gander_turn_create(assistant, &options, &turn, &err));
    put_prompt(out, gander_turn_describe(turn));
    gander_status status = put_reply(&(Reading){turn, out}, order);
    gander_turn_free(turn);
    return status;
}

/* Counts the failures that were reported. Any other outcome must be as long as with no failure. */
static gander_status starve(json_object *order, TextBuffer *out)
{
    TextBuffer result = {0};
    size_t expected = 0, reported = 0, wrong = 0;
    for (long n = 0, left = 0; left == 0; n++) {
        gander_assistant *assistant;
        result.length = 0;
        allocations_until_failure = n;
        gander_status status = gander_assistant_create(chat_template, &assistant, &err);
        if (status == GANDER_OK)
            status = take_turn(assistant, order, &result);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        gander_assistant_free(assistant);
        expected = n ? expected : result.length;
        reported += status == GANDER_ERROR_MEMORY;
        wrong +=
            status != GANDER_ERROR_MEMORY && (status != GANDER_OK || result.length != expected);
    }
    free(result.bytes);
    put_number(out, "\"reported\": ", reported);
    put_number(out, "\"wrong\": ", wrong);
    return GANDER_OK;
}

static void answer(gander_assistant *assistant, json_object *order)
{
    TextBuffer out = {0};
    append_string(&out, "{");
    gander_status status =
        json_member(order, "scarce") ? starve(order, &out) : take_turn(assistant, order, &out);
    if (status != GANDER_OK) {
        out.length = 0;
        put_string(&out, "{\"error\": ", text_of(err.message));
        put_number(&out, "\"unsupported\": ", status == GANDER_ERROR_UNSUPPORTED);
        put_number(&out, "\"argument\": ", status == GANDER_ERROR_ARGUMENT);
    }
    if (scheduler) {
        gander_scheduler_stats stats = {sizeof stats};
        gander_scheduler_describe(scheduler, &stats);
        put_number(&out, "\"idle_jobs\": ", stats.idle_jobs);
        finish_work();
    }
    json_write_end(&out, '}');
    printf("%.*s\n", (int)out.length, out.bytes);
    fflush(stdout);
    free(out.bytes);
}

static gander_status start_scheduler(const char *path)
{
    gander_model_options options = {sizeof options, .threads = 1};
    TRY(gander_model_load(path, &options, &model, &err));
    TRY(gander_runner_create(model, &runner, &err));
    return gander_scheduler_create(runner, NULL, &scheduler, &err);
}

static gander_status serve(const char *tokenizer_file, const char *template_file)
{
    TRY(gander_tokenizer_load(tokenizer_file, NULL, &tokenizer, &err));
    gander_template_options source = {sizeof source, tokenizer, template_file};
    TRY(gander_template_create(&source, &chat_template, &err));
    gander_assistant *assistant;
    TRY(gander_assistant_create(chat_template, &assistant, &err));
    char *line = NULL;
    size_t capacity;
    json_object *order;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0 &&
                         json_parse(line, (size_t)length, "the order", &order, &err) == GANDER_OK;
         json_object_put(order))
        answer(assistant, order);
    free(line);
    gander_assistant_free(assistant);
    return GANDER_OK;
}

int main(int argc, char **argv)
{
    bool failed = argc < 3 || (argv[3] && start_scheduler(argv[3]) != GANDER_OK) ||
                  serve(argv[1], argv[2]) != GANDER_OK;
    if (failed)
        fprintf(stderr, "usage: check_turn TOKENIZER TEMPLATE [MODEL]; %s\n", err.message);
    gander_scheduler_free(scheduler);
    gander_runner_free(runner);
    gander_model_free(model);
    gander_template_free(chat_template);
    gander_tokenizer_free(tokenizer);
    return failed;
}
