/* /v1/completions, with log-probabilities in its own, older shape. */
#include "http/routes.h"
#include "openai.h"

#include <math.h>
#include <string.h>

#define OBJECT "text_completion"

/* Two tokens can have the same text, but a key must not repeat, so only the likelier is listed. */
static bool is_listed(const Generation *g, int32_t token, const gander_candidate *list,
                      size_t count)
{
    Text text = token_text(g->model, token);
    for (size_t i = 0; i < count; i++) {
        Text other = token_text(g->model, list[i].token);
        if (list[i].token == token || (text.length && text_equals(text, other)))
            return true;
    }
    return false;
}

/* The likeliest tokens, and then the one that came. */
static void write_alternatives(Generation *g, const gander_candidate *scores)
{
    if (isnan(scores[0].logprob)) {
        json_printf(&g->out, "null");
        return;
    }
    json_printf(&g->out, "{");
    for (size_t i = 0; i <= g->n_top; i++) {
        gander_candidate candidate = scores[i < g->n_top ? 1 + i : 0];
        if (candidate.token < 0 || is_listed(g, candidate.token, scores + 1, i))
            continue;
        json_separate(&g->out);
        openai_write_token(g, candidate.token);
        json_printf(&g->out, ":");
        openai_write_logprob(g, candidate.logprob);
    }
    json_printf(&g->out, "}");
}

/* Offsets count characters from the start of the prompt's text. A BOS or a space that the tokenizer
 * put before that text takes up no room. */
static void write_offsets(Choice *c, size_t from)
{
    const Model *model = c->generation->model;
    size_t lead = 0;
    if (!c->n_written) {
        size_t spelled = 0, given = utf8_count(text_buffer_view(&c->echo));
        for (size_t at = 0; at < c->n_prompt; at++)
            spelled += utf8_count(token_text(model, choice_tokens(c)[at]));
        lead = !from && spelled > given ? spelled - given : 0;
        c->text_offset = from ? given : 0;
    }
    for (size_t at = from; at < choice_length(c); at++) {
        json_printf(&c->generation->out, at > from ? ",%zu" : "%zu", c->text_offset);
        size_t length = utf8_count(token_text(model, choice_tokens(c)[at]));
        size_t hidden = length < lead ? length : lead;
        lead -= hidden;
        c->text_offset += length - hidden;
    }
}

/* Writes the log-probabilities of the tokens that have not been written yet. */
static void write_logprobs(Choice *c)
{
    Generation *g = c->generation;
    if (!g->has_logprobs) {
        json_printf(&g->out, ",'logprobs':null");
        return;
    }
    size_t from = c->n_written || g->echoes ? c->n_written : c->n_prompt, to = choice_length(c);
    json_printf(&g->out, ",'logprobs':{'tokens':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&g->out);
        openai_write_token(g, choice_tokens(c)[at]);
    }
    json_printf(&g->out, "],'token_logprobs':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&g->out);
        openai_write_logprob(g, choice_scores(c, at)->logprob);
    }
    json_printf(&g->out, "],'top_logprobs':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&g->out);
        write_alternatives(g, choice_scores(c, at));
    }
    json_printf(&g->out, "],'text_offset':[");
    write_offsets(c, from);
    json_printf(&g->out, "]}");
}

static void write_text(Choice *c, Text text)
{
    TextBuffer joined = {0};
    if (c->generation->echoes && !c->n_written)
        text_buffer_join(&joined, &c->echo);
    text_buffer_add(&joined, text.bytes, text.length);
    json_printf(&c->generation->out, ",'text':%.*s", SPAN(text_buffer_view(&joined)));
    c->generation->out.failed |= joined.failed;
    text_buffer_free(&joined);
    write_logprobs(c);
}

static void write_whole(Generation *g)
{
    openai_open(g, OBJECT);
    for (Choice *c = g->choices; c < g->choices + g->n_choices; c++) {
        json_separate(&g->out);
        json_printf(&g->out, "{'index':%zu", c->index);
        write_text(c, c->n_parts ? text_buffer_view(&c->parts->text) : text_of(""));
        openai_close_choice(c, true);
    }
    openai_close_whole(g);
}

static void write_chunk(Choice *c, Text text, bool is_last)
{
    openai_open_chunk(c, OBJECT);
    write_text(c, text);
    openai_close_chunk(c, is_last);
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    (void)part;
    if (more.length || c->generation->wants_ids)
        write_chunk(c, more, false);
}

static void end_choice(Choice *c)
{
    write_chunk(c, text_of(""), true);
}

static void end(Generation *g)
{
    openai_end(g, OBJECT);
}

static const ApiWriter writer = {
    .id_prefix = "cmpl-",
    .content_type = JSON_TYPE,
    .ping = COMMENT_PING,
    .whole = write_whole,
    .extend_part = extend_part,
    .end_choice = end_choice,
    .end = end,
    .fail = openai_fail,
};

static void read_constraint(Generation *g)
{
    Exchange *x = g->exchange;
    gander_turn_options request = {sizeof request, .parsed = x->json.value};
    gander_error err;
    if (!has_problem(&x->problem) && gander_request_grammar(&request, &g->grammar, &err))
        refuse_for(&x->problem, &err);
}

/* Tokenising megabytes takes seconds. So if a text is many times as long as the context, its start
 * is tried first, which is usually enough to refuse it. */
static void refuse_if_far_too_long(Exchange *x, Text text)
{
    enum { BYTES_PER_TOKEN = 32 };
    size_t context = x->model->info->context;
    if (!context || x->server->options.shifts_context ||
        text.length / 2 / BYTES_PER_TOKEN < context)
        return;
    Text start = {text.bytes, BYTES_PER_TOKEN * context};
    start.length = utf8_valid_length(start);
    TextBuffer tokens = {0};
    encode_text(x, start, 0, &tokens);
    if (tokens.length / sizeof(int32_t) > 2 * context)
        refuse(&x->problem, PROBLEM_CONTEXT,
               "the request (over %zu tokens and a reply) exceeds the available context size (%zu "
               "tokens); shorten it",
               2 * context, context);
    text_buffer_free(&tokens);
}

/* A client that applies a chat template itself may have spelled the BOS token already. */
static void drop_second_bos(Exchange *x, TextBuffer *tokens)
{
    const int32_t *ids = (const int32_t *)tokens->bytes;
    if (tokens->length < 2 * sizeof *ids || ids[0] != ids[1] ||
        ids[0] != gander_tokenizer_bos(x->model->tokenizer))
        return;
    TextBuffer added = {0};
    encode_text(x, text_of(""), 0, &added);
    if (added.length && memcmp(added.bytes, ids, sizeof *ids) == 0) {
        tokens->length -= sizeof *ids;
        memmove(tokens->bytes, ids + 1, tokens->length);
    }
    text_buffer_free(&added);
}

/* A text that is to follow the tokens of a state does not begin a sequence. */
static void encode_prompt(Exchange *x, const Settings *s, Text text, TextBuffer *tokens)
{
    refuse_if_far_too_long(x, text);
    if (field_flag(x->json, "add_special_tokens", true)) {
        encode_text(x, text, 0, tokens);
        drop_second_bos(x, tokens);
        if (start_begins(s, &(gander_turn_prompt){(const int32_t *)tokens->bytes,
                                                  tokens->length / sizeof(int32_t)}))
            return;
    }
    tokens->length = 0;
    encode_text(x, text, GANDER_ENCODE_NO_BOS, tokens);
}

static void add_prompt(Generation *g, const Settings *s, json_object *given)
{
    Exchange *x = g->exchange;
    Text text = json_string_text(given);
    TextBuffer tokens = {0};
    if (text.bytes)
        encode_prompt(x, s, text, &tokens);
    else if (json_object_is_type(given, json_type_array))
        read_tokens(x, given, "prompt", &tokens);
    else
        refuse(&x->problem, PROBLEM_INVALID,
               "\"prompt\" must be a string, a list of token ids, or a list of either");
    gander_turn_prompt prompt = {(const int32_t *)tokens.bytes, tokens.length / sizeof(int32_t),
                                 .grammar = g->grammar};
    if (!prompt.n_tokens && !s->start)
        refuse(&x->problem, PROBLEM_INVALID,
               "\"prompt\" is empty, and this model puts no token before it");
    size_t first = g->n_added;
    generation_add_prompt(g, s, &prompt);
    for (size_t i = first; i < g->n_added && (g->echoes || g->has_logprobs); i++) {
        if (text.bytes)
            text_buffer_add(&g->choices[i].echo, text.bytes, text.length);
        else
            spell_tokens(g->model, prompt.tokens, prompt.n_tokens, &g->choices[i].echo);
    }
    text_buffer_free(&tokens);
}

void serve_completions(Exchange *x)
{
    Problem *p = &x->problem;
    Settings s = openai_read_settings(x, ON_COMPLETIONS);
    if (field_integer(x->json, "best_of", 1, INT32_MAX, 1) > (int64_t)s.n)
        refuse(p, PROBLEM_UNSUPPORTED, "\"best_of\" is not supported; use \"n\"");
    s.generate.logprobs = json_member(x->json.value, "logprobs");
    s.generate.top_logprobs = (size_t)field_integer(x->json, "logprobs", 0, GANDER_MAX_TOP, 0);
    bool echoes = field_flag(x->json, "echo", false);
    s.prompt_logprobs = echoes && s.generate.logprobs;

    json_object *prompt = json_member(x->json.value, "prompt");
    size_t count = field_count(field_member(x->json, "prompt"));
    bool is_batch =
        count && !json_object_is_type(json_object_array_get_idx(prompt, 0), json_type_int);
    size_t n_prompts = is_batch ? count : 1;
    Generation *g = generation_create(x, &writer, &s, n_prompts);
    if (g) {
        g->echoes = echoes;
        openai_read_generation(g);
        read_constraint(g);
        for (size_t i = 0; i < n_prompts && !has_problem(p); i++)
            add_prompt(g, &s, is_batch ? json_object_array_get_idx(prompt, i) : prompt);
        generation_run(g);
    }
    settings_free(&s);
}
