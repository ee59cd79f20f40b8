#include "openai.h"

#include "base/json_text.h"

#include <math.h>

enum { MAX_CHOICES = 128 };

Settings openai_read_settings(Exchange *x, Routes route)
{
    Settings s = settings_read(x, route);
    s.n = (size_t)field_integer(x->json, "n", 1, MAX_CHOICES, 1);
    return s;
}

void openai_read_generation(Generation *g)
{
    Exchange *x = g->exchange;
    Field options = field_optional(x->json, "stream_options", json_type_object);
    g->wants_usage = field_flag(options, "include_usage", false);
    g->wants_ids = field_flag(x->json, "return_token_ids", !g->model->tokenizer);
}

void openai_open(Generation *g, const char *object)
{
    json_printf(&g->out, "{'id':%s,'object':%s,'created':%zu,'model':%s,'choices':[", g->id.text,
                object, g->created, g->model->name);
}

void openai_close_whole(Generation *g)
{
    gander_usage u = generation_usage(g);
    json_printf(&g->out,
                "],'usage':{'prompt_tokens':%zu,'completion_tokens':%zu,'total_tokens':%zu,"
                "'prompt_tokens_details':{'cached_tokens':%zu},"
                "'completion_tokens_details':{'reasoning_tokens':%zu}}",
                u.prompt_tokens, u.reply_tokens, u.prompt_tokens + u.reply_tokens, u.reused_tokens,
                generation_thought_tokens(g));
    generation_write_report(g);
    json_printf(&g->out, "}");
}

void openai_open_chunk(Choice *c, const char *object)
{
    json_printf(&c->generation->out, "data: ");
    openai_open(c->generation, object);
    json_printf(&c->generation->out, "{'index':%zu", c->index);
}

static void write_ids(Choice *c, const char *key, size_t from, size_t to)
{
    json_printf(&c->generation->out, ",%s:", key);
    write_tokens(&c->generation->out, choice_tokens(c) + from, to - from);
}

void openai_close_choice(Choice *c, bool is_last)
{
    if (c->generation->wants_ids && is_last)
        write_ids(c, "prompt_token_ids", 0, c->n_prompt);
    if (c->generation->wants_ids)
        write_ids(c, "token_ids", c->n_written > c->n_prompt ? c->n_written : c->n_prompt,
                  choice_length(c));
    c->n_written = choice_length(c);
    const char *reason = choice_is_cut(c) ? "length" : c->n_calls ? "tool_calls" : "stop";
    json_printf(&c->generation->out, ",'finish_reason':%s}", is_last ? reason : NULL);
}

void openai_close_chunk(Choice *c, bool is_last)
{
    openai_close_choice(c, is_last);
    json_printf(&c->generation->out, "]");
    if (is_last && !c->generation->n_running)
        generation_write_report(c->generation);
    json_printf(&c->generation->out, "}\n\n");
}

void openai_end(Generation *g, const char *object)
{
    if (g->wants_usage) {
        json_printf(&g->out, "data: ");
        openai_open(g, object);
        openai_close_whole(g);
        json_printf(&g->out, "\n\n");
    }
    json_printf(&g->out, "data: [DONE]\n\n");
}

void openai_fail(Generation *g)
{
    json_printf(&g->out, "data: ");
    problem_write(&g->problem, API_OPENAI, &g->out);
    json_printf(&g->out, "\n\ndata: [DONE]\n\n");
}

void openai_write_token(Generation *g, int32_t token)
{
    Text text = token_text(g->model, token);
    if (!text.length) {
        json_printf(&g->out, "'token_id:%d'", token);
    } else if (utf8_valid_length(text) == text.length) {
        json_printf(&g->out, "%.*s", SPAN(text));
    } else {
        json_printf(&g->out, "'bytes:");
        for (size_t i = 0; i < text.length; i++)
            text_buffer_printf(&g->out, "\\\\x%02x", (unsigned char)text.bytes[i]);
        json_printf(&g->out, "'");
    }
}

void openai_write_logprob(Generation *g, float logprob)
{
    json_printf(&g->out, "%g", isinf(logprob) ? -9999 : logprob); /* As OpenAI has it. */
}

gander_tool_identity openai_tool_of(const Choice *c, const Part *part)
{
    const gander_tool_identity *tool =
        part->kind == PART_CALL ? gander_turn_find_tool(c->turn, part->name) : NULL;
    return tool ? *tool : (gander_tool_identity){GANDER_TOOL_FUNCTION, part->name};
}

bool is_json_object(Text text)
{
    json_type type;
    return json_text_type(text, &type) && type == json_type_object;
}

/* A call that is unfinished or broken has no input. Arguments that are whole but lack the input are
 * passed on as they are, for the tool to refuse. */
void openai_write_custom_input(TextBuffer *out, const Part *part)
{
    Text arguments = text_buffer_view(&part->text);
    Text input = is_json_object(arguments) ? json_text_member(arguments, GANDER_CUSTOM_INPUT)
                                           : text_of("\"\"");
    if (text_starts_with(input, text_of("\"")))
        text_buffer_append(out, input);
    else
        json_printf(out, "%.*s", SPAN(arguments));
}
