#include "chat/templates/traits.h"

#include "chat/conversation/variation.h"
#include "text/tokenizer.h"

#include <stdio.h>

#define NAME "probe_function"
#define PROSE "Probing prose."
#define RESULT "Probing result."
#define TOOL_WORDS "Probing tool."

static const char sample_request[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"},"
    "{\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"a1b2c3d4e\", \"function\":"
    "{\"name\": \"" NAME "\", \"arguments\": {\"key\": \"value\"}}}]},"
    "{\"role\": \"tool\", \"tool_call_id\": \"a1b2c3d4e\", \"content\": \"" RESULT "\"}],"
    "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"" NAME "\","
    "\"description\": \"" TOOL_WORDS "\", \"parameters\": {\"type\": \"object\", \"properties\":"
    "{\"key\": {\"type\": \"string\", \"description\": \"A key.\"}}, \"required\": [\"key\"]}}}]}";

typedef struct Probe {
    TemplateTraits tried;
    Conversation sample;
    Rendering rendering;
    bool out_of_memory;
} Probe;

/* What the template makes of the sample's first messages; nothing if it refuses them. */
static Text try_rendering(Probe *t, size_t n_messages)
{
    rendering_free(&t->rendering);
    Variation variation = {&t->tried, &t->sample, n_messages};
    gander_status status = variation_render(&variation, &t->rendering, NULL);
    t->out_of_memory |= status == GANDER_ERROR_MEMORY;
    return status == GANDER_OK ? text_buffer_view(&t->rendering.text) : text_of("");
}

static const char *find(Text text, const char *part)
{
    return text_search(text, text_of(part));
}

/* Where the sample's call is, as `format` writes it; or NULL. */
static const char *find_call(Text text, CallFormat format)
{
    const CallSyntax *s = call_syntax(format);
    if (format == CALLS_PYTHONIC)
        return find(text, PYTHONIC_BEGIN "[" NAME "(");
    if (format == CALLS_KIMI) /* Its templates print a call's id, and not its name. */
        return find(text, KIMI_ARGUMENTS "{") ? find(text, KIMI_CALL_BEGIN) : NULL;
    char start[256];
    snprintf(start, sizeof start, "%s" NAME "%s%s", s->before_name, s->after_name,
             s->parameter ? "<" : "{");
    return find(text, s->trigger) ? find(text, start) : NULL;
}

static bool recognize_format(Text text, CallFormat *out)
{
    for (int format = 0; format < N_CALL_FORMATS; format++)
        if (find_call(text, format)) {
            *out = format;
            return true;
        }
    return false;
}

static void find_calls(Probe *t, TemplateTraits *found)
{
    /* Some templates print the calls only of a message with no content, and others fail on one. */
    for (int attempt = 0; attempt < 4 && !found->prints_calls; attempt++) {
        t->tried.wants_string_arguments = found->wants_string_arguments = attempt >= 2;
        t->tried.wants_null_content = found->wants_null_content = attempt % 2 == 0;
        found->prints_calls = recognize_format(try_rendering(t, 3), &found->format);
    }
    if (!found->prints_calls)
        return;
    Text text = text_buffer_view(&t->rendering.text);
    found->prints_tools = find(text, TOOL_WORDS);
    found->prints_results = find(text, RESULT);
    if (found->format == CALLS_GEMMA) {
        t->tried.format = CALLS_GEMMA;
        t->tried.folds_results = true;
        found->folds_results = find(try_rendering(t, 3), RESULT);
        found->prints_results |= found->folds_results;
    }
    t->sample.messages[1].content = text_of(PROSE);
    text = try_rendering(t, 3);
    const char *call = find_call(text, found->format), *prose = find(text, PROSE);
    found->prints_calls_after_prose = call && (!prose || prose < call);
}

static size_t count_tokens(Probe *t, const char *text)
{
    IdList ids = {0};
    t->out_of_memory |= tokenizer_encode_chat(t->tried.chat_template->tokenizer, text_of(text),
                                              NULL, &ids, NULL) == GANDER_ERROR_MEMORY;
    free(ids.ids);
    return ids.count;
}

/* For a template that prints no calls, or none that can be read back. */
static CallFormat choose_format(Probe *t)
{
    if (count_tokens(t, DEEPSEEK_CALLS_BEGIN) == 1)
        return CALLS_DEEPSEEK_FENCED;
    if (count_tokens(t, KIMI_CALLS_BEGIN) == 1)
        return CALLS_KIMI;
    if (count_tokens(t, PYTHONIC_BEGIN) == 1)
        return CALLS_PYTHONIC;
    return find(try_rendering(t, 1), "\nAssistant:") ? CALLS_MARKDOWN : CALLS_TAGGED_LIST;
}

static bool thinks_unasked(Probe *t, CallFormat format)
{
    /* The prompts of Gemma 4 and LFM2 need not show that they think. */
    const gander_template *source = t->tried.chat_template;
    if (source->thought_tags == THOUGHT_CHANNEL)
        return true;
    t->sample.thinking = GANDER_THINKING_ON;
    if (find(try_rendering(t, 1), "<think"))
        return false;
    t->sample.thinking = GANDER_THINKING_OFF;
    return find(try_rendering(t, 1), "</think") ||
           (format == CALLS_PYTHONIC && source->names_thought);
}

/* A template may refuse a level that it does not know, or treat it as its default. So a level is
 * known if it renders, and differently from a made-up one. The default is among the others that the
 * source names, and is taken to be "medium" if it names none. */
static EffortSet find_efforts(Probe *t)
{
    static const char made_up[] = "{\"reasoning_effort\": \"probing\"}";
    t->sample.thinking = GANDER_THINKING_ON;
    t->out_of_memory |= json_parse(made_up, strlen(made_up), "", &t->sample.variables, NULL) != 0;
    TextBuffer unknown = {0};
    text_buffer_append(&unknown, try_rendering(t, 1));
    json_object_put(t->sample.variables);
    t->sample.variables = NULL;
    EffortSet distinct = 0, usual = 0;
    for (Effort effort = EFFORT_NONE; effort <= EFFORT_MAX; effort++) {
        t->tried.efforts = 1U << effort;
        t->sample.effort = effort;
        Text text = try_rendering(t, 1);
        if (text.length)
            *(text_equals(text, text_buffer_view(&unknown)) ? &usual : &distinct) |= 1U << effort;
    }
    t->sample.effort = EFFORT_UNSET;
    t->out_of_memory |= unknown.failed;
    text_buffer_free(&unknown);
    EffortSet named = usual & t->tried.chat_template->quoted_efforts & ~(1U << EFFORT_NONE);
    return distinct ? distinct | (named ? named : usual & 1U << EFFORT_MEDIUM) : 0;
}

gander_status template_traits_find(const gander_template *chat_template, TemplateTraits *out,
                                   gander_error *err)
{
    static const char common_text[] = "the thing\n\n";
    *out = (TemplateTraits){chat_template};
    Probe t = {{chat_template, .prints_tools = true, .prints_calls = true,
                .prints_calls_after_prose = true, .prints_results = true}};
    gander_turn_options request = {sizeof request, sample_request, strlen(sample_request)};
    gander_status status = conversation_read(&request, &t.sample, err);
    if (status == GANDER_OK) {
        find_calls(&t, out);
        t.sample.tools.count = 0;
        if (!out->prints_calls)
            out->format = choose_format(&t);
        out->thinks_unasked = thinks_unasked(&t, out->format);
        out->efforts = find_efforts(&t);
        out->tokens_merge = count_tokens(&t, common_text) < strlen(common_text);
    }
    conversation_free(&t.sample);
    rendering_free(&t.rendering);
    return t.out_of_memory ? FAIL_MEMORY(err) : status;
}
