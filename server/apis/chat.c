/* /v1/chat/completions. */
#include "http/routes.h"
#include "openai.h"

#define CHUNK "chat.completion.chunk"

static void open_candidate(Generation *g, gander_candidate candidate)
{
    Text text = token_text(g->model, candidate.token);
    json_separate(&g->out);
    json_printf(&g->out, "{'token':");
    openai_write_token(g, candidate.token);
    json_printf(&g->out, ",'logprob':");
    openai_write_logprob(g, candidate.logprob);
    json_printf(&g->out, ",'bytes':[");
    for (size_t i = 0; i < text.length; i++)
        json_printf(&g->out, i ? ",%d" : "%d", (unsigned char)text.bytes[i]);
    json_printf(&g->out, "]");
}

/* Writes the log-probabilities of the tokens that have not been written yet. */
static void write_logprobs(Choice *c)
{
    Generation *g = c->generation;
    if (!g->has_logprobs) {
        json_printf(&g->out, ",'logprobs':null");
        return;
    }
    json_printf(&g->out, ",'logprobs':{'refusal':null,'content':[");
    for (size_t at = c->n_written ? c->n_written : c->n_prompt; at < choice_length(c); at++) {
        const gander_candidate *scores = choice_scores(c, at);
        open_candidate(g, scores[0]);
        json_printf(&g->out, ",'top_logprobs':[");
        for (size_t i = 1; i <= g->n_top && scores[i].token >= 0; i++) {
            open_candidate(g, scores[i]);
            json_printf(&g->out, "}");
        }
        json_printf(&g->out, "]}");
    }
    json_printf(&g->out, "]}");
}

static TextBuffer join_parts(const Choice *c, PartKind kind)
{
    TextBuffer joined = {0};
    for (size_t i = 0; i < c->n_parts; i++)
        if (c->parts[i].kind == kind)
            text_buffer_join(&joined, &c->parts[i].text);
    c->generation->out.failed |= joined.failed;
    return joined;
}

static bool is_custom_call(const Choice *c, const Part *part)
{
    return openai_tool_of(c, part).kind == GANDER_TOOL_CUSTOM;
}

/* Writes the members of a call, with the arguments that it has so far. */
static void write_call(const Choice *c, const Part *part, TextBuffer *out)
{
    json_printf(out, "'id':%s,", part->call_id);
    if (is_custom_call(c, part)) {
        json_printf(out, "'type':'custom','custom':{'name':%s,'input':", part->name);
        openai_write_custom_input(out, part);
        json_printf(out, "}");
    } else {
        json_printf(out, "'type':'function','function':{'name':%s,'arguments':%.*s}", part->name,
                    SPAN(text_buffer_view(&part->text)));
    }
}

static void write_message(const Choice *c, TextBuffer *out)
{
    TextBuffer thought = join_parts(c, PART_THOUGHT), answer = join_parts(c, PART_ANSWER);
    Text content = answer.length || !c->n_calls ? text_buffer_view(&answer) : (Text){0};
    json_printf(out, "{'role':'assistant','content':%.*s", SPAN(content));
    if (thought.length && !c->generation->hides_thought)
        json_printf(out, ",'reasoning_content':%.*s", SPAN(thought));
    for (const Part *part = c->parts; c->n_calls && part < c->parts + c->n_parts; part++) {
        if (part->kind != PART_CALL)
            continue;
        json_printf(out, part->call ? ",{" : ",'tool_calls':[{");
        write_call(c, part, out);
        json_printf(out, "}");
    }
    json_printf(out, c->n_calls ? "]}" : "}");
    text_buffer_free(&thought);
    text_buffer_free(&answer);
}

static void write_whole(Generation *g)
{
    openai_open(g, "chat.completion");
    for (Choice *c = g->choices; c < g->choices + g->n_choices; c++) {
        json_separate(&g->out);
        json_printf(&g->out, "{'index':%zu,'message':", c->index);
        write_message(c, &g->out);
        write_logprobs(c);
        openai_close_choice(c, true);
    }
    openai_close_whole(g);
}

static void begin(Generation *g)
{
    for (Choice *c = g->choices; c < g->choices + g->n_choices; c++) {
        openai_open_chunk(c, CHUNK);
        json_printf(&g->out, ",'delta':{'role':'assistant','content':''},'logprobs':null");
        openai_close_chunk(c, false);
    }
}

static void write_call_chunk(Choice *c, const Part *part)
{
    TextBuffer *out = &c->generation->out;
    openai_open_chunk(c, CHUNK);
    json_printf(out, ",'delta':{'tool_calls':[{'index':%zu,", part->call);
    write_call(c, part, out);
    json_printf(out, "}]}");
    write_logprobs(c);
    openai_close_chunk(c, false);
}

static void open_part(Choice *c, const Part *part)
{
    if (part->kind == PART_CALL && !is_custom_call(c, part))
        write_call_chunk(c, part);
}

/* A custom tool's input is known only once the arguments that hold it are whole. */
static void close_part(Choice *c, const Part *part)
{
    if (is_custom_call(c, part) && is_json_object(text_buffer_view(&part->text)))
        write_call_chunk(c, part);
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    if (is_custom_call(c, part) || (part->kind == PART_THOUGHT && c->generation->hides_thought))
        return;
    openai_open_chunk(c, CHUNK);
    if (part->kind == PART_CALL)
        json_printf(&c->generation->out,
                    ",'delta':{'tool_calls':[{'index':%zu,'function':{'arguments':%.*s}}]}",
                    part->call, SPAN(more));
    else
        json_printf(&c->generation->out, ",'delta':{%s:%.*s}",
                    part->kind == PART_THOUGHT ? "reasoning_content" : "content", SPAN(more));
    write_logprobs(c);
    openai_close_chunk(c, false);
}

static void end_choice(Choice *c)
{
    openai_open_chunk(c, CHUNK);
    json_printf(&c->generation->out, ",'delta':{}");
    write_logprobs(c);
    openai_close_chunk(c, true);
}

static void end(Generation *g)
{
    openai_end(g, CHUNK);
}

static const ApiWriter writer = {
    .id_prefix = "chatcmpl-",
    .content_type = JSON_TYPE,
    .ping = COMMENT_PING,
    .whole = write_whole,
    .begin = begin,
    .open_part = open_part,
    .extend_part = extend_part,
    .close_part = close_part,
    .end_choice = end_choice,
    .end = end,
    .fail = openai_fail,
};

void serve_chat(Exchange *x)
{
    Problem *p = &x->problem;
    Field modalities = field_optional(x->json, "modalities", json_type_array);
    for (size_t i = 0; i < field_count(modalities); i++)
        if (!text_is(json_text(json_object_array_get_idx(modalities.value, i)), "text"))
            field_refuse(modalities, GANDER_ERROR_UNSUPPORTED,
                         "can hold only one modality, \"text\"");
    Settings s = openai_read_settings(x, ON_CHAT);
    settings_check_chat(x);
    s.generate.logprobs = field_flag(x->json, "logprobs", false);
    s.generate.top_logprobs = (size_t)field_integer(x->json, "top_logprobs", 0, GANDER_MAX_TOP, 0);
    if (s.generate.top_logprobs && !s.generate.logprobs)
        refuse(p, PROBLEM_INVALID, "\"top_logprobs\" needs \"logprobs\": true");
    Generation *g = generation_create(x, &writer, &s, 1);
    if (g) {
        openai_read_generation(g);
        g->hides_thought = !field_flag(x->json, "include_reasoning", true) ||
                           field_flag(field_member(x->json, "reasoning"), "exclude", false);
        generation_add_chat(g, &s, GANDER_API_CHAT_COMPLETIONS);
        generation_run(g);
    }
    settings_free(&s);
}
