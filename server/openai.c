#include "openai.h"

#include <math.h>

enum { MAX_CHOICES = 128 };

Settings openai_read_settings(Exchange *x)
{
    static const char *const unsupported[] = {"grammar",
                                              "json_schema",
                                              "guided_json",
                                              "guided_regex",
                                              "guided_choice",
                                              "guided_grammar",
                                              "structured_outputs",
                                              "min_tokens",
                                              "stop_token_ids",
                                              "allowed_token_ids",
                                              "bad_words",
                                              "use_beam_search",
                                              "truncate_prompt_tokens",
                                              "include_stop_str_in_output",
                                              NULL};
    refuse_fields(&x->problem, x->json, unsupported);
    Settings s = settings_read(x, "stop");
    s.n = (size_t)field_integer(&x->problem, x->json, "n", 1, MAX_CHOICES, 1);
    return s;
}

void openai_read_job(Job *job)
{
    Exchange *x = job->exchange;
    json_object *options = field_of_type(&x->problem, x->json, "stream_options", json_type_object);
    job->wants_usage = field_flag(&x->problem, options, "include_usage", false);
    job->wants_ids = field_flag(&x->problem, x->json, "return_token_ids", !job->server->tokenizer);
}

void openai_open(Job *job, const char *object)
{
    json_printf(&job->out, "{'id':%s,'object':%s,'created':%zu,'model':%s,'choices':[",
                job->id.text, object, job->created, job->server->options.model_name);
}

void openai_close_whole(Job *job)
{
    gander_usage u = job_usage(job);
    json_printf(&job->out,
                "],'usage':{'prompt_tokens':%zu,'completion_tokens':%zu,'total_tokens':%zu,"
                "'prompt_tokens_details':{'cached_tokens':%zu},"
                "'completion_tokens_details':{'reasoning_tokens':%zu}}",
                u.prompt_tokens, u.reply_tokens, u.prompt_tokens + u.reply_tokens, u.reused_tokens,
                job_thought_tokens(job));
    job_write_report(job);
    json_printf(&job->out, "}");
}

void openai_open_chunk(Choice *c, const char *object)
{
    json_printf(&c->job->out, "data: ");
    openai_open(c->job, object);
    json_printf(&c->job->out, "{'index':%zu", c->index);
}

static void write_ids(Choice *c, const char *key, size_t from, size_t to)
{
    json_printf(&c->job->out, ",%s:", key);
    write_tokens(&c->job->out, choice_tokens(c) + from, to - from);
}

void openai_close_choice(Choice *c, bool is_last)
{
    if (c->job->wants_ids && is_last)
        write_ids(c, "prompt_token_ids", 0, c->n_prompt);
    if (c->job->wants_ids)
        write_ids(c, "token_ids", c->n_written > c->n_prompt ? c->n_written : c->n_prompt,
                  choice_length(c));
    c->n_written = choice_length(c);
    const char *reason = choice_is_cut(c) ? "length" : c->n_calls ? "tool_calls" : "stop";
    json_printf(&c->job->out, ",'finish_reason':%s}", is_last ? reason : NULL);
}

void openai_close_chunk(Choice *c, bool is_last)
{
    openai_close_choice(c, is_last);
    json_printf(&c->job->out, "]");
    if (is_last && !c->job->n_running)
        job_write_report(c->job);
    json_printf(&c->job->out, "}\n\n");
}

void openai_end(Job *job, const char *object)
{
    if (job->wants_usage) {
        json_printf(&job->out, "data: ");
        openai_open(job, object);
        openai_close_whole(job);
        json_printf(&job->out, "\n\n");
    }
    json_printf(&job->out, "data: [DONE]\n\n");
}

void openai_fail(Job *job)
{
    json_printf(&job->out, "data: ");
    problem_write(&job->problem, API_OPENAI, &job->out);
    json_printf(&job->out, "\n\ndata: [DONE]\n\n");
}

void openai_write_token(Job *job, int32_t token)
{
    Text text = token_text(job->server, token);
    if (!text.length) {
        json_printf(&job->out, "'token_id:%d'", token);
    } else if (utf8_valid_length(text) == text.length) {
        json_printf(&job->out, "%.*s", SPAN(text));
    } else {
        json_printf(&job->out, "'bytes:");
        for (size_t i = 0; i < text.length; i++)
            text_buffer_printf(&job->out, "\\\\x%02x", (unsigned char)text.bytes[i]);
        json_printf(&job->out, "'");
    }
}

void openai_write_logprob(Job *job, float logprob)
{
    json_printf(&job->out, "%g", isinf(logprob) ? -9999 : logprob); /* As OpenAI has it. */
}
