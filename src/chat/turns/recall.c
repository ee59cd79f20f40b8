#include "chat/turns/recall.h"

#include "base/machine.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

enum { ID_DIGITS = 16 };

/* Hashes the messages before the first reply. If two conversations collide, they only share a date.
 */
static uint64_t hash_opening(const Conversation *c, bool *has_reply)
{
    uint64_t hash = 0;
    size_t i = 0;
    for (; i < c->n_messages && c->messages[i].role != ROLE_ASSISTANT; i++) {
        const Message *m = &c->messages[i];
        hash = XXH3_64bits_withSeed(m->content.bytes, m->content.length, hash);
        for (size_t j = m->first_image; j < m->first_image + m->n_images; j++)
            hash = XXH3_64bits_withSeed(gander_image_describe(c->images[j].image)->hash,
                                        GANDER_IMAGE_HASH_BYTES, hash);
    }
    *has_reply = i < c->n_messages;
    return hash;
}

time_t recall_date(Recall *r, const Conversation *conversation, time_t now)
{
    bool has_reply;
    uint64_t opening = hash_opening(conversation, &has_reply);
    for (RecalledDate *d = r->dates; d < r->dates + min_size(r->n_dates, MAX_DATES); d++)
        if (d->opening == opening) {
            if (!has_reply) /* Another conversation begins in the same way. */
                d->date = now;
            return d->date;
        }
    r->dates[r->n_dates++ % MAX_DATES] = (RecalledDate){opening, now};
    return now;
}

static void forget_oldest_call(Recall *r)
{
    free(r->calls[r->first_call].arguments);
    r->call_bytes -= r->calls[r->first_call].length;
    r->first_call = (r->first_call + 1) % MAX_CALLS;
    r->n_calls--;
}

gander_status call_id_create(CallId *id, gander_error *err)
{
    uint64_t number;
    if (!random_bytes(&number, sizeof number))
        return FAIL_ERRNO(err, "draw", "a random id for a tool call");
    snprintf(id->text, sizeof id->text, "call_%016" PRIx64, number);
    return GANDER_OK;
}

gander_status recall_add_call(Recall *r, Text arguments, const CallId *id, gander_error *err)
{
    if (arguments.length > MAX_CALL_BYTES)
        return GANDER_OK;
    while (r->n_calls == MAX_CALLS || r->call_bytes + arguments.length > MAX_CALL_BYTES)
        forget_oldest_call(r);
    char *copy = mem_alloc(arguments.length, 1);
    if (!copy)
        return FAIL_MEMORY(err);
    memcpy(copy, arguments.bytes, arguments.length);
    r->calls[(r->first_call + r->n_calls++) % MAX_CALLS] =
        (RecalledCall){*id, copy, arguments.length};
    r->call_bytes += arguments.length;
    return GANDER_OK;
}

/* Only the digits of the id are compared, since a client may change its prefix. */
static const RecalledCall *find_call(const Recall *r, Text id)
{
    for (size_t i = r->n_calls; id.length >= ID_DIGITS && i-- > 0;) {
        const RecalledCall *call = &r->calls[(r->first_call + i) % MAX_CALLS];
        const char *digits = call->id.text + strlen("call_");
        if (memcmp(digits, id.bytes + id.length - ID_DIGITS, ID_DIGITS) == 0)
            return call;
    }
    return NULL;
}

static bool is_number(json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

/* JavaScript writes 1.0 as 1. Beyond 2^53, numbers that differ may have been rounded alike. */
static bool numbers_equal(json_object *a, json_object *b)
{
    double value = json_object_get_double(a);
    return value == json_object_get_double(b) && value > -0x1p53 && value < 0x1p53;
}

/* NOLINTNEXTLINE(misc-no-recursion): json_parse() limits the depth. */
static bool values_equal(json_object *a, json_object *b)
{
    if (is_number(a) && is_number(b))
        return numbers_equal(a, b);
    if (json_object_is_type(a, json_type_array) && json_object_is_type(b, json_type_array)) {
        bool equal = json_object_array_length(a) == json_object_array_length(b);
        for (size_t i = 0; equal && i < json_object_array_length(a); i++)
            equal = values_equal(json_object_array_get_idx(a, i), json_object_array_get_idx(b, i));
        return equal;
    }
    if (!json_object_is_type(a, json_type_object) || !json_object_is_type(b, json_type_object))
        return json_object_equal(a, b);
    json_object_iter member;
    json_object *other;
    json_object_object_foreachC(a, member)
    {
        if (!json_object_object_get_ex(b, member.key, &other) || !values_equal(member.val, other))
            return false;
    }
    return json_object_object_length(a) == json_object_object_length(b);
}

static gander_status restore(const Recall *r, ToolCall *call, Arena *arena, gander_error *err)
{
    const RecalledCall *sent = find_call(r, call->id);
    /* Parsing no more than a multiple of what came back keeps the time linear in the request. */
    if (!sent || sent->length / 16 > call->arguments.length ||
        text_equals(call->arguments, (Text){sent->arguments, sent->length}))
        return GANDER_OK;
    json_object *a = NULL, *b = NULL;
    gander_status status = json_parse(sent->arguments, sent->length, "arguments", &a, err);
    if (status == GANDER_OK)
        status = json_parse(call->arguments.bytes, call->arguments.length, "arguments", &b, err);
    if (status == GANDER_OK && values_equal(a, b)) {
        call->arguments = (Text){arena_string(arena, sent->arguments, sent->length), sent->length};
        status = call->arguments.bytes ? GANDER_OK : FAIL_MEMORY(err);
    }
    json_object_put(a);
    json_object_put(b);
    return status;
}

gander_status recall_arguments(const Recall *r, Conversation *c, gander_error *err)
{
    for (const Message *m = c->messages; m != END_OF(c->messages, c->n_messages); m++)
        for (size_t i = 0; i < m->n_calls; i++)
            TRY(restore(r, &m->calls[i], &c->arena, err));
    return GANDER_OK;
}

void recall_free(Recall *r)
{
    while (r->n_calls)
        forget_oldest_call(r);
}
