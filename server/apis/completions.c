/* /v1/completions, with log-probabilities in its own, older shape. */
#include "http/routes.h"
#include "openai.h"

#include <math.h>
#include <string.h>

#define OBJECT "text_completion"

enum { DEFAULT_TOKENS = 16 };

static size_t count_characters(Text text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += ((unsigned char)text.bytes[i] & 0xc0) != 0x80;
    return count;
}

/* Two tokens can have one text, and a key must not come twice: the likelier has it. */
static bool is_listed(const Generation *generation, int32_t token, const gander_candidate *list,
                      size_t count)
{
    Text text = token_text(generation->server, token);
    for (size_t i = 0; i < count; i++) {
        Text other = token_text(generation->server, list[i].token);
        if (list[i].token == token || (text.length && text.length == other.length &&
                                       memcmp(text.bytes, other.bytes, text.length) == 0))
            return true;
    }
    return false;
}

/* The likeliest tokens, and then the one that came. */
static void write_alternatives(Generation *generation, const gander_candidate *scores)
{
    if (isnan(scores[0].logprob)) {
        json_printf(&generation->out, "null");
        return;
    }
    json_printf(&generation->out, "{");
    for (size_t i = 0; i <= generation->n_top; i++) {
        gander_candidate candidate = scores[i < generation->n_top ? 1 + i : 0];
        if (candidate.token < 0 || is_listed(generation, candidate.token, scores + 1, i))
            continue;
        json_separate(&generation->out);
        openai_write_token(generation, candidate.token);
        json_printf(&generation->out, ":");
        openai_write_logprob(generation, candidate.logprob);
    }
    json_printf(&generation->out, "}");
}

/* In characters from the start of the prompt. Its tokens may spell a BOS or a space before it. */
static void write_offsets(Choice *c, size_t from)
{
    const Server *server = c->generation->server;
    size_t lead = 0;
    if (!c->n_written) {
        size_t spelled = 0, given = count_characters(text_buffer_view(&c->echo));
        for (size_t at = 0; at < c->n_prompt; at++)
            spelled += count_characters(token_text(server, choice_tokens(c)[at]));
        lead = !from && spelled > given ? spelled - given : 0;
        c->text_offset = from ? given : 0;
    }
    for (size_t at = from; at < choice_length(c); at++) {
        json_printf(&c->generation->out, at > from ? ",%zu" : "%zu", c->text_offset);
        size_t length = count_characters(token_text(server, choice_tokens(c)[at]));
        size_t hidden = length < lead ? length : lead;
        lead -= hidden;
        c->text_offset += length - hidden;
    }
}

/* Of the tokens that are not yet written. */
static void write_logprobs(Choice *c)
{
    Generation *generation = c->generation;
    if (!generation->has_logprobs) {
        json_printf(&generation->out, ",'logprobs':null");
        return;
    }
    size_t from = c->n_written || generation->echoes ? c->n_written : c->n_prompt,
           to = choice_length(c);
    json_printf(&generation->out, ",'logprobs':{'tokens':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&generation->out);
        openai_write_token(generation, choice_tokens(c)[at]);
    }
    json_printf(&generation->out, "],'token_logprobs':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&generation->out);
        openai_write_logprob(generation, choice_scores(c, at)->logprob);
    }
    json_printf(&generation->out, "],'top_logprobs':[");
    for (size_t at = from; at < to; at++) {
        json_separate(&generation->out);
        write_alternatives(generation, choice_scores(c, at));
    }
    json_printf(&generation->out, "],'text_offset':[");
    write_offsets(c, from);
    json_printf(&generation->out, "]}");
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

static void write_whole(Generation *generation)
{
    openai_open(generation, OBJECT);
    for (Choice *c = generation->choices; c < generation->choices + generation->n_choices; c++) {
        json_separate(&generation->out);
        json_printf(&generation->out, "{'index':%zu", c->index);
        write_text(c, c->n_parts ? text_buffer_view(&c->parts->text) : text_of(""));
        openai_close_choice(c, true);
    }
    openai_close_whole(generation);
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

static void end(Generation *generation)
{
    openai_end(generation, OBJECT);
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

static void read_format(Generation *generation)
{
    Problem *p = &generation->exchange->problem;
    json_object *format =
        field_of_type(p, generation->exchange->json, "response_format", json_type_object);
    Text type = format ? field_required_text(p, format, "type") : text_of("text");
    TextBuffer schema = {0};
    if (text_is(type, "json_object")) {
        json_printf(&schema, "{'type':'object'}");
    } else if (text_is(type, "json_schema")) {
        json_object *named = field_required(p, format, "json_schema", json_type_object);
        json_printf(&schema, "%p", (void *)field_required(p, named, "schema", json_type_object));
    } else if (!text_is(type, "text")) {
        refuse(p, PROBLEM_INVALID, "response_format",
               "the type of \"response_format\" must be text, json_object or json_schema");
    }
    gander_error err;
    if (schema.failed)
        refuse_for_memory(p);
    if (schema.length && !p->kind &&
        gander_grammar_from_schema(schema.bytes, schema.length, &generation->grammar, &err))
        refuse_for(p, &err);
    text_buffer_free(&schema);
}

/* A text that is to follow the tokens of a state does not begin a sequence. */
static void encode_prompt(Exchange *x, const Settings *s, Text text, TextBuffer *tokens)
{
    encode_text(x, text, 0, tokens);
    if (start_begins(s, (const int32_t *)tokens->bytes, tokens->length / sizeof(int32_t)))
        return;
    tokens->length = 0;
    encode_text(x, text, GANDER_ENCODE_NO_BOS, tokens);
}

static void add_prompt(Generation *generation, const Settings *s, json_object *given)
{
    Exchange *x = generation->exchange;
    Text text = string_of(given);
    TextBuffer tokens = {0};
    if (text.bytes)
        encode_prompt(x, s, text, &tokens);
    else if (json_object_is_type(given, json_type_array))
        list_tokens(&x->problem, given, "prompt", generation->server->info->vocabulary, &tokens);
    else
        refuse(&x->problem, PROBLEM_INVALID, "prompt",
               "\"prompt\" must be a string, a list of token ids, or a list of either");
    gander_turn_prompt prompt = {(const int32_t *)tokens.bytes, tokens.length / sizeof(int32_t),
                                 .grammar = generation->grammar};
    if (!prompt.n_tokens && !s->start)
        refuse(&x->problem, PROBLEM_INVALID, "prompt",
               "the prompt is empty, and this model puts no token before it");
    size_t first = generation->n_added;
    generation_add_prompt(generation, s, &prompt);
    for (size_t i = first;
         i < generation->n_added && (generation->echoes || generation->has_logprobs); i++) {
        if (text.bytes)
            text_buffer_add(&generation->choices[i].echo, text.bytes, text.length);
        else
            spell_tokens(generation->server, prompt.tokens, prompt.n_tokens,
                         &generation->choices[i].echo);
    }
    text_buffer_free(&tokens);
}

void serve_completions(Exchange *x)
{
    Problem *p = &x->problem;
    refuse_fields(p, x->json, (const char *[]){"suffix", NULL});
    Settings s = openai_read_settings(x);
    if (field_integer(p, x->json, "best_of", 1, INT32_MAX, 1) > (int64_t)s.n)
        refuse(p, PROBLEM_UNSUPPORTED, "best_of", "\"best_of\" is not supported; use \"n\"");
    s.generate.max_tokens = DEFAULT_TOKENS;
    settings_read_limit(x, &s, "max_tokens", 0);
    s.generate.logprobs = field(x->json, "logprobs");
    s.generate.top_logprobs = (size_t)field_integer(p, x->json, "logprobs", 0, GANDER_MAX_TOP, 0);
    bool echoes = field_flag(p, x->json, "echo", false);
    s.prompt_logprobs = echoes && s.generate.logprobs;

    json_object *prompt = field(x->json, "prompt");
    bool is_batch = list_length(prompt) &&
                    !json_object_is_type(json_object_array_get_idx(prompt, 0), json_type_int);
    size_t n_prompts = is_batch ? list_length(prompt) : 1;
    Generation *generation = generation_create(x, &writer, &s, n_prompts);
    if (generation) {
        generation->echoes = echoes;
        openai_read_generation(generation);
        read_format(generation);
        for (size_t i = 0; i < n_prompts && !p->kind; i++)
            add_prompt(generation, &s, is_batch ? json_object_array_get_idx(prompt, i) : prompt);
        generation_launch(generation);
    }
    settings_free(&s);
}
