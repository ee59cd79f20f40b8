#include "stored.h"

#include "http/routes.h"

#include <stdio.h>

#define NOT_STORED                                                                        \
    "which is not stored; the server keeps only its latest responses, so send the whole " \
    "conversation as \"input\""

/* The type of a reference may be left out. */
static bool is_reference(json_object *item)
{
    json_object *type = json_member(item, "type");
    return type ? text_is(json_text(type), "item_reference")
                : json_member(item, "id") && !json_member(item, "role");
}

static bool has_references(Field input)
{
    for (size_t i = 0; i < field_count(input); i++)
        if (is_reference(json_object_array_get_idx(input.value, i)))
            return true;
    return false;
}

static bool copy_item(Exchange *x, const char *item_id, TextBuffer *out)
{
    const char *first = strchr(item_id, '_'), *last = strrchr(item_id, '_');
    uint32_t index;
    Id id;
    if (first == last || !text_to_number(text_of(last + 1), 10, &index))
        return false;
    snprintf(id.text, sizeof id.text, RESPONSE_PREFIX "%.*s", (int)(last - first - 1), first + 1);
    return response_store_copy_item(&x->tenant->responses, text_of(id.text), index, out);
}

static void write_reference(Exchange *x, Field item, TextBuffer *out)
{
    Text id = field_required_text(item, "id");
    if (id.bytes && !copy_item(x, id.bytes, out))
        field_refuse(field_member(item, "id"), GANDER_ERROR_NOT_FOUND,
                     "of this item_reference is \"%.*s\", " NOT_STORED, TEXT_SHOWN(id));
}

/* Writes the request's own items, each followed by a comma. It stops once it has `most` bytes. */
static void write_input(Exchange *x, TextBuffer *out, uint64_t most)
{
    Field input = field_member(x->json, "input");
    if (json_object_is_type(input.value, json_type_string))
        json_printf(out, "{'role':'user','content':%p}, ", (void *)input.value);
    else
        field_optional(x->json, "input", json_type_array);
    for (size_t i = 0; i < field_count(input) && out->length <= most; i++) {
        Field item = field_object_at(input, i);
        if (is_reference(item.value))
            write_reference(x, item, out);
        else
            json_printf(out, "%p, ", (void *)item.value);
    }
}

/* The earlier charge is given back first, so that two growing requests never wait for each other.
 */
static void replace_input(Exchange *x, Text items)
{
    json_object *input = NULL;
    uint64_t charge =
        x->charges.bytes[CHARGE_INPUT] + parsed_bytes(items, json_count_values(items));
    exchange_charge(x, CHARGE_INPUT, 0, &x->problem);
    if (!exchange_charge(x, CHARGE_INPUT, charge, &x->problem) ||
        json_parse(items.bytes, items.length, "the conversation", &input, &x->problem.error))
        return;
    if (!json_set_member(x->json.value, "input", input)) {
        json_object_put(input);
        refuse_for_memory(&x->problem);
    }
}

void stored_expand_input(Exchange *x)
{
    Text previous = field_text(x->json, "previous_response_id");
    if (has_problem(&x->problem) ||
        (!previous.length && !has_references(field_member(x->json, "input"))))
        return;
    uint64_t most = x->server->options.max_body;
    TextBuffer items = {0};
    append_string(&items, "[");
    if (previous.length && !response_store_copy_items(&x->tenant->responses, previous, &items))
        field_refuse(field_member(x->json, "previous_response_id"), GANDER_ERROR_NOT_FOUND,
                     "is \"%.*s\", " NOT_STORED, TEXT_SHOWN(previous));
    write_input(x, &items, most);
    if (items.length > most)
        refuse(&x->problem, PROBLEM_TOO_LARGE,
               "with the items that it refers to, the request has more than %zu bytes",
               (size_t)most);
    json_write_end(&items, ']');
    if (items.failed)
        refuse_for_memory(&x->problem);
    if (!has_problem(&x->problem))
        replace_input(x, text_buffer_view(&items));
    text_buffer_free(&items);
}

void stored_add(Exchange *x, Id id, Text response, Text output)
{
    TextBuffer input = {0};
    write_input(x, &input, (uint64_t)STORED_RESPONSE_MIB << 20);
    if (!input.failed && !has_problem(&x->problem))
        response_store_add(&x->tenant->responses, id,
                           &(ResponseTexts){response, text_buffer_view(&input), output});
    text_buffer_free(&input);
}

static void refuse_unknown(Exchange *x)
{
    refuse(&x->problem, PROBLEM_NOT_FOUND, "there is no stored response \"%.80s\"", x->name);
}

void serve_stored_response(Exchange *x)
{
    Arena arena = {0};
    TextBuffer out = {0};
    const char *streams = query_value(x, &arena, "stream");
    if (streams && strcmp(streams, "false") != 0)
        refuse(&x->problem, PROBLEM_UNSUPPORTED, "\"stream\" is not supported here; leave it out");
    else if (!response_store_copy(&x->tenant->responses, text_of(x->name), &out))
        refuse_unknown(x);
    arena_free(&arena);
    exchange_answer(x, &out);
}

void serve_delete_response(Exchange *x)
{
    TextBuffer out = {0};
    if (!response_store_delete(&x->tenant->responses, text_of(x->name)))
        refuse_unknown(x);
    json_printf(&out, "{'id':%s,'object':'response','deleted':true}", x->name);
    exchange_answer(x, &out);
}
