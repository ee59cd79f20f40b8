/* Grammars and the replies that they constrain, for constrained.py: a line of JSON in, and one out.
 *
 * In: "schema", "regex" or "gbnf", as text, or the fields of ReplyRules; "texts" to match; and
 * "n_replies" to make, with the seeds from 0. With "scarce", each allocation is made to fail in
 * turn. */
#include "base/json_text.h"
#include "chat/turns/reply_grammar.h"
#include "gander/gander.h"
#include "grammar/reader.h"
#include "scarce_memory.h"

#include <stdio.h>

enum { MAX_BIASES = 64, MAX_TOOLS = 256 };

static gander_error err;
static gander_runner *runner;
static gander_state *prompted;

static size_t integer(json_object *order, const char *key)
{
    return (size_t)json_object_get_int64(json_member(order, key));
}

static size_t count_of(json_object *list)
{
    return list ? json_object_array_length(list) : 0;
}

static void put_integer(TextBuffer *out, const char *before, long number, const char *after)
{
    char text[64];
    snprintf(text, sizeof text, "%s%ld%s", before, number, after);
    append_string(out, text);
}

static gander_status make_grammar(json_object *order, gander_grammar **out)
{
    Text schema = json_string_text(json_member(order, "schema"));
    if (schema.bytes)
        return gander_grammar_from_schema(schema.bytes, schema.length, out, &err);
    Text regex = json_string_text(json_member(order, "regex"));
    Text gbnf = json_string_text(json_member(order, "gbnf"));
    if (regex.bytes && !json_member(order, "as_reply"))
        return gander_grammar_from_regex(regex.bytes, regex.length, out, &err);
    if (gbnf.bytes && !json_member(order, "as_reply"))
        return gander_grammar_from_gbnf(gbnf.bytes, gbnf.length, out, &err);
    gander_prompt prompt = {.opens_thought = json_member_bool(order, "opens_thought", false),
                            .ends_in_tag = json_member_bool(order, "ends_in_tag", false)};
    Tool tools[MAX_TOOLS];
    json_object *functions = json_member(order, "functions");
    ToolList listed = {tools, min_size(count_of(functions), MAX_TOOLS)};
    for (size_t i = 0; i < listed.count; i++) {
        json_object *function = json_object_array_get_idx(functions, i);
        tools[i] =
            (Tool){json_text(json_member(function, "name")), json_member(function, "parameters")};
    }
    ReplyRules rules = {&prompt,
                        json_member_bool(order, "may_think", false),
                        json_member(order, "value") != NULL,
                        json_member(order, "value"),
                        listed,
                        (CallFormat)integer(order, "format"),
                        json_member_bool(order, "single_call", false),
                        regex,
                        gbnf};
    return reply_grammar(&rules, out, &err);
}

static gander_status put_match(TextBuffer *out, const gander_grammar *grammar, Text text)
{
    Reader reader = {0};
    Bookmark at = {matcher_init(&reader.matcher, grammar)};
    bool fits = at.position;
    for (size_t i = 0; fits && i < text.length; i++) {
        matcher_settle(&reader.matcher, &at.position);
        fits = reader_read(&reader, &at, text_slice(text, i, i + 1), false);
    }
    fits = fits && matcher_set(&reader.matcher, at.position)->is_complete;
    append_string(out, fits ? "true, " : "false, ");
    gander_status status = matcher_status(&reader.matcher, &err);
    reader_free(&reader);
    return status;
}

/* Each is [token, text, finish]. */
static gander_status put_pieces(TextBuffer *out, gander_generator *generator)
{
    const gander_piece *piece;
    append_string(out, "[");
    do {
        TRY(gander_generate(generator, &piece, &err));
        put_integer(out, "[", piece->token, ", ");
        json_write_string(out, (Text){piece->text, piece->length});
        put_integer(out, ", ", piece->finish, "], ");
    } while (!piece->finish);
    json_write_end(out, ']');
    append_string(out, ", ");
    return GANDER_OK;
}

static gander_status put_reply(TextBuffer *out, const gander_grammar *grammar, json_object *order,
                               size_t seed)
{
    gander_logit_bias biases[MAX_BIASES];
    json_object *favoured = json_member(order, "favoured");
    gander_sampling sampling = {sizeof sampling, json_member(order, "greedy") ? 0 : 1,
                                (int32_t)integer(order, "top_k"), .seed = seed, .biases = biases};
    for (size_t i = 0; i < min_size(count_of(favoured), MAX_BIASES); i++)
        biases[sampling.n_biases++] =
            (gander_logit_bias){json_object_get_int(json_object_array_get_idx(favoured, i)),
                                (float)integer(order, "favour")};
    const char *stop = json_member_string(order, "stop");
    gander_generate_options options = {
        sizeof options, integer(order, "max_tokens"), &sampling,          &stop,
        stop != NULL,   .grammar = grammar,           .force_close = true};
    gander_state *state;
    gander_generator *generator;
    TRY(gander_state_fork(prompted, &state, &err));
    gander_status status = gander_generator_create(runner, state, &options, &generator, &err);
    if (status == GANDER_OK)
        status = put_pieces(out, generator);
    gander_generator_free(generator);
    gander_state_free(state);
    return status;
}

static gander_status obey(json_object *order, TextBuffer *out)
{
    gander_grammar *grammar;
    TRY(make_grammar(order, &grammar));
    gander_status status = GANDER_OK;
    json_object *texts = json_member(order, "texts");
    append_string(out, "{\"matches\": [");
    for (size_t i = 0; !status && i < count_of(texts); i++)
        status = put_match(out, grammar, json_string_text(json_object_array_get_idx(texts, i)));
    json_write_end(out, ']');
    append_string(out, ", \"replies\": [");
    for (size_t seed = 0; !status && seed < integer(order, "n_replies"); seed++)
        status = put_reply(out, grammar, order, seed);
    json_write_end(out, ']');
    append_string(out, "}");
    gander_grammar_free(grammar);
    return status ? status : text_buffer_status(out, &err);
}

/* Every failure must be reported, or else change nothing. */
static void starve(json_object *order, Text expected, TextBuffer *out)
{
    long reported = 0, wrong = 0;
    for (long n = 1, left = 0; left == 0; n++) {
        TextBuffer result = {0};
        allocations_until_failure = n;
        gander_status status = obey(order, &result);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        reported += status == GANDER_ERROR_MEMORY;
        wrong += status != GANDER_ERROR_MEMORY &&
                 (status != GANDER_OK || !text_equals(text_buffer_view(&result), expected));
        free(result.bytes);
    }
    put_integer(out, "{\"reported\": ", reported, ", ");
    put_integer(out, "\"wrong\": ", wrong, "}");
}

static void answer(json_object *order)
{
    TextBuffer result = {0}, instead = {0};
    gander_status status = obey(order, &result);
    if (status != GANDER_OK) {
        put_integer(&instead, "{\"status\": ", status, ", \"error\": ");
        json_write_string(&instead, text_of(err.message));
        append_string(&instead, "}");
    } else if (json_member(order, "scarce")) {
        starve(order, text_buffer_view(&result), &instead);
    }
    Text line = text_buffer_view(instead.length ? &instead : &result);
    printf("%.*s\n", (int)line.length, line.bytes);
    fflush(stdout);
    free(result.bytes);
    free(instead.bytes);
}

static gander_status take_orders(const gander_model *model)
{
    TRY(gander_runner_create(model, &runner, &err));
    TRY(gander_state_create(model, &prompted, &err));
    gander_input input = {sizeof input, prompted, (const int32_t[]){70, 71}, 2};
    TRY(gander_step(runner, &input, 1, &err));
    char *line = NULL;
    size_t capacity;
    while (getline(&line, &capacity, stdin) > 0) {
        json_object *order = json_tokener_parse(line);
        answer(order);
        json_object_put(order);
    }
    free(line);
    return GANDER_OK;
}

int main(int argc, char **argv)
{
    gander_model *model = NULL;
    gander_model_options options = {.size = sizeof options, .threads = 1};
    if (argc > 2) {
        options.context = strtoul(argv[2], NULL, 10);
        options.tokenizer = argv[3];
    }
    bool failed = argc < 2 || gander_model_load(argv[1], &options, &model, &err) != GANDER_OK ||
                  take_orders(model) != GANDER_OK;
    if (failed)
        fprintf(stderr, "usage: check_grammar MODEL [CONTEXT [TOKENIZER]]; %s\n", err.message);
    gander_state_free(prompted);
    gander_runner_free(runner);
    gander_model_free(model);
    return failed;
}
