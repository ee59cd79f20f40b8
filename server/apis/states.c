/* /v1/states: exporting a reply's state, and uploading one to continue from. */
#include "generation.h"
#include "http/routes.h"

#include <event2/http.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STATE_TYPE "application/octet-stream"

static void write_upload(const Upload *upload, TextBuffer *out)
{
    json_separate(out);
    json_printf(out, "{'id':%s,'object':'state','tokens':%zu,'bytes':%zu}", upload->id.text,
                gander_state_position(upload->state), (size_t)upload->bytes);
}

void serve_states(Exchange *x)
{
    TextBuffer out = {0};
    json_printf(&out, "{'object':'list','data':[");
    for (const Upload *u = TAILQ_FIRST(&x->tenant->store.uploads); u; u = TAILQ_NEXT(u, link))
        write_upload(u, &out);
    json_printf(&out, "]}");
    exchange_answer(x, &out);
}

static gander_orientation read_orientation(Exchange *x)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(x->request));
    if (!query || !strstr(query, "orientation"))
        return GANDER_ORIENTATION_UNKNOWN;
    if (strcmp(query, "orientation=key_value") == 0)
        return GANDER_ORIENTATION_KEY_VALUE;
    if (strcmp(query, "orientation=value_key") != 0)
        refuse(&x->problem, PROBLEM_INVALID,
               "the only query is ?orientation=value_key or ?orientation=key_value");
    return GANDER_ORIENTATION_VALUE_KEY;
}

void serve_upload(Exchange *x)
{
    TextBuffer out = {0};
    const Upload *upload = store_upload(&x->tenant->store, x->server->options.model, x->body,
                                        read_orientation(x), &x->problem);
    if (upload)
        write_upload(upload, &out);
    exchange_answer(x, &out);
}

void serve_delete(Exchange *x)
{
    Upload *upload = store_find_upload(&x->tenant->store, text_of(x->name));
    TextBuffer out = {0};
    json_printf(&out, "{'id':%s,'object':'state','deleted':true}", x->name);
    if (upload)
        store_delete(&x->tenant->store, upload);
    else
        refuse(&x->problem, PROBLEM_NOT_FOUND, "no state \"%.80s\" is uploaded", x->name);
    exchange_answer(x, &out);
}

static void write_state(const gander_state *state, TextBuffer *out, Problem *p)
{
    void *bytes;
    size_t size;
    gander_error err;
    if (gander_state_save_buffer(state, &bytes, &size, &err)) {
        refuse_for(p, &err);
        return;
    }
    text_buffer_add(out, bytes, size);
    gander_free(bytes);
}

static void write_reached_state(Generation *g)
{
    write_state(g->choices->state, &g->out, &g->problem);
}

static const ApiWriter writer = {"", STATE_TYPE, .whole = write_reached_state};

static size_t read_choice(Exchange *x)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(x->request));
    char digits[8] = "0";
    int end = 0;
    if (query && (sscanf(query, "choice=%7[0-9]%n", digits, &end) != 1 || query[end]))
        refuse(&x->problem, PROBLEM_INVALID, "the only query is ?choice=N");
    return strtoul(digits, NULL, 10);
}

/* Only a reply's tokens are kept, so they are submitted again. The cache usually has their state.
 */
static void export_reply(Exchange *x)
{
    const Store *store = &x->tenant->store;
    const ReplyRecord *record = store_find_record(store, text_of(x->name), read_choice(x));
    Settings s = {.sampling = {.size = sizeof s.sampling},
                  .generate = {.size = sizeof s.generate},
                  .n = 1,
                  .salt = record ? record->salt : (CacheSalt){""},
                  .follows_start = true};
    if (!record)
        refuse(&x->problem, PROBLEM_NOT_FOUND,
               "the id \"%.80s\" is neither an uploaded state nor a recent reply with that choice",
               x->name);
    else if (*record->start.text &&
             !(s.start = store_find_upload(store, text_of(record->start.text))))
        refuse(&x->problem, PROBLEM_NOT_FOUND, "that reply began from %s, which is deleted",
               record->start.text);
    Generation *g = generation_create(x, &writer, &s, 1);
    if (g && record) {
        g->keeps_state = true;
        generation_add_prompt(g, &s,
                              &(gander_turn_prompt){record->tokens, record->n_tokens,
                                                    .context_keep = record->context_keep});
        generation_launch(g);
    }
}

void serve_export(Exchange *x)
{
    const Upload *upload = store_find_upload(&x->tenant->store, text_of(x->name));
    if (!upload) {
        export_reply(x);
        return;
    }
    TextBuffer out = {0};
    write_state(upload->state, &out, &x->problem);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        exchange_send(x, HTTP_OK, STATE_TYPE, &out);
}
