/* The input is a byte that picks the format, a byte of flags, and what a model wrote. The result
 * must not depend on how that is divided, and every call's arguments must be an object that
 * begins with what was streamed of it. */
#include "fuzz.h"

#include "chat/turns/reply.h"
#include "text/unicode.h"

enum { SINGLE_CALL = 1, ONLY_AT_START = 2, OPENS_THOUGHT = 4, ENDS_IN_TAG = 8, SKIPS_SPACE = 16 };
enum { CUT = 32, CONSTRAINED = 64, IN_CHANNEL = 128 };

static const char schema_text[] =
    "{\"properties\": {\"s\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"}, "
    "\"o\": {\"type\": \"object\"}, \"b\": {\"type\": [\"boolean\", \"null\"]}, "
    "\"e\": {\"anyOf\": [{\"enum\": [1, \"1\"]}, {\"$ref\": \"#/properties/o\"}]}}, "
    "\"patternProperties\": {\"^x\": {\"type\": \"string\"}}}";

/* Adds text, and checks that a partial call only grows. `shown` keeps its arguments. */
static void add(Reply *reply, Text text, TextEnd end, TextBuffer *shown)
{
    const CallList *calls = &reply->calls;
    size_t partial = calls->count - 1;
    REQUIRE(succeeds(reply_add(reply, text, end, &why)));
    if (shown->length) {
        REQUIRE(partial < calls->count);
        REQUIRE(calls->items[partial].state == CALL_BROKEN ||
                text_starts_with(call_list_get(calls, partial).arguments, text_buffer_view(shown)));
    }
    shown->length = 0;
    if (calls->count && calls->items[calls->count - 1].state == CALL_PARTIAL) {
        Text arguments = call_list_get(calls, calls->count - 1).arguments;
        json_type type;
        REQUIRE(end == TEXT_OPEN && !json_text_type(arguments, &type));
        REQUIRE(utf8_valid_length(arguments) == arguments.length);
        text_buffer_append(shown, arguments);
    }
}

static Reply sort(Text text, const CallRules *rules, unsigned flags, bool by_character)
{
    gander_prompt prompt = {.opens_thought = flags & OPENS_THOUGHT,
                            .ends_in_tag = flags & ENDS_IN_TAG};
    Reply reply = reply_after(&prompt, flags & SKIPS_SPACE);
    reply.rules = rules;
    reply.thought_tags = flags & IN_CHANNEL ? THOUGHT_CHANNEL : THOUGHT_THINK;
    TextBuffer shown = {0};
    while (by_character && text.length) {
        size_t length = utf8_first(text).length;
        add(&reply, text_slice(text, 0, length), TEXT_OPEN, &shown);
        text = text_from(text, length);
    }
    add(&reply, text, flags & CUT ? TEXT_CUT : TEXT_ENDED, &shown);
    text_buffer_free(&shown);
    return reply;
}

static bool same_text(const TextBuffer *a, const TextBuffer *b)
{
    return text_equals(text_buffer_view(a), text_buffer_view(b));
}

static void compare(const Reply *a, const Reply *b)
{
    REQUIRE(same_text(&a->thought, &b->thought));
    REQUIRE(same_text(&a->answer, &b->answer));
    size_t n_whole = 0;
    for (size_t i = 0; i < b->calls.count; i++) {
        if (b->calls.items[i].state == CALL_BROKEN)
            continue;
        REQUIRE(n_whole < a->calls.count);
        ToolCall call = call_list_get(&a->calls, n_whole++), other = call_list_get(&b->calls, i);
        json_type type;
        REQUIRE(text_equals(call.name, other.name) && is_function_name(call.name));
        REQUIRE(text_equals(call.arguments, other.arguments));
        REQUIRE(json_text_type(call.arguments, &type) && type == json_type_object);
    }
    REQUIRE(n_whole == a->calls.count);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static json_object *schema;
    if (!schema)
        REQUIRE(succeeds(json_parse(schema_text, strlen(schema_text), "f", &schema, &why)));
    const Tool listed[] = {
        {text_of("g")}, {text_of("f"), schema}, {text_of("h"), schema, .is_strict = true}};
    ToolList tools = {listed, COUNT_OF(listed)};
    if (size < 2)
        return 0;
    unsigned flags = data[1];
    CallRules rules = {data[0] % N_CALL_FORMATS, tools,
                       flags & SINGLE_CALL,      flags & ONLY_AT_START,
                       flags & CONSTRAINED,      .streams = true};
    Text text = {(const char *)data + 2, size - 2};
    text.length = utf8_valid_length(text); /* A decoder gives nothing else. */
    Reply whole = sort(text, &rules, flags, false), divided = sort(text, &rules, flags, true);
    compare(&whole, &divided);
    reply_free(&whole);
    reply_free(&divided);
    return 0;
}
