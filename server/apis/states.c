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
    json_printf(out, "{'id':%s,'object':'state','model':%s,'tokens':%zu,'bytes':%zu}",
                upload->id.text, upload->model->name, gander_state_position(upload->state),
                (size_t)upload->bytes);
}

void serve_states(Exchange *x)
{
    Store *store = &x->tenant->store;
    TextBuffer out = {0};
    json_printf(&out, "{'object':'list','data':[");
    mutex_lock(&store->lock);
    for (const Upload *u = TAILQ_FIRST(&store->uploads); u; u = TAILQ_NEXT(u, link))
        write_upload(u, &out);
    mutex_unlock(&store->lock);
    json_printf(&out, "]}");
    exchange_answer(x, &out);
}

static gander_orientation read_orientation(Exchange *x)
{
    Arena arena = {0};
    const char *given = query_value(x, &arena, "orientation");
    gander_orientation orientation = GANDER_ORIENTATION_UNKNOWN;
    if (given && strcmp(given, "key_value") == 0)
        orientation = GANDER_ORIENTATION_KEY_VALUE;
    else if (given && strcmp(given, "value_key") == 0)
        orientation = GANDER_ORIENTATION_VALUE_KEY;
    else if (given)
        refuse(&x->problem, PROBLEM_INVALID,
               "give ?orientation=value_key or ?orientation=key_value");
    arena_free(&arena);
    return orientation;
}

void serve_upload(Exchange *x)
{
    Store *store = &x->tenant->store;
    TextBuffer out = {0};
    Upload *upload = store_upload(store, x->model, x->body, read_orientation(x), &x->problem);
    if (upload)
        write_upload(upload, &out);
    store_release_upload(store, upload);
    exchange_answer(x, &out);
}

void serve_delete(Exchange *x)
{
    TextBuffer out = {0};
    json_printf(&out, "{'id':%s,'object':'state','deleted':true}", x->name);
    if (!store_delete_upload(&x->tenant->store, text_of(x->name)))
        refuse(&x->problem, PROBLEM_NOT_FOUND, "no state \"%.80s\" is uploaded", x->name);
    exchange_answer(x, &out);
}

/* The file stays in memory until the client has read it, so it is charged before it is made. */
static void write_state(Exchange *x, const gander_state *state, TextBuffer *out, Problem *p)
{
    void *bytes;
    size_t size;
    gander_error err;
    if (!exchange_charge(x, CHARGE_DOWNLOAD, state_bytes(state, x->model->info), p))
        return;
    if (gander_state_save_buffer(state, &bytes, &size, &err))
        refuse_for(p, &err);
    else
        *out = (TextBuffer){bytes, size, size};
}

static void write_reached_state(Generation *g)
{
    write_state(g->exchange, g->choices->state, &g->out, &g->problem);
}

static const ApiWriter writer = {"", STATE_TYPE, .whole = write_reached_state};

static size_t read_choice(Exchange *x)
{
    char digits[8] = "0";
    int end = 0;
    if (x->query && (sscanf(x->query, "choice=%7[0-9]%n", digits, &end) != 1 || x->query[end]))
        refuse(&x->problem, PROBLEM_INVALID, "the only query is ?choice=N");
    return strtoul(digits, NULL, 10);
}

/* Only a reply's tokens and images are kept, so they are submitted again. The cache usually has
 * their state. */
static void export_reply(Exchange *x)
{
    Store *store = &x->tenant->store;
    size_t choice = read_choice(x);
    Model *model = store_find_model(store, text_of(x->name), choice);
    ReplyRecord *record = model && exchange_use_model(x, model)
                              ? store_copy_record(store, text_of(x->name), choice)
                              : NULL;
    Settings s = {.sampling = {.size = sizeof s.sampling},
                  .generate = {.size = sizeof s.generate},
                  .n = 1,
                  .salt = record ? record->salt : (CacheSalt){""},
                  .store = store,
                  .follows_start = true,
                  .source_length = record ? record->source_length : 0};
    if (!record)
        refuse(&x->problem, PROBLEM_NOT_FOUND,
               "the id \"%.80s\" is neither an uploaded state nor a recent reply with that choice",
               x->name);
    else if (*record->start.text &&
             !(s.start = store_hold_upload(store, text_of(record->start.text))))
        refuse(&x->problem, PROBLEM_NOT_FOUND, "that reply began from %s, which is deleted",
               record->start.text);
    Generation *g = generation_create(x, &writer, &s, 1);
    if (g && record) {
        g->keeps_state = true;
        generation_add_prompt(g, &s,
                              &(gander_turn_prompt){record->tokens, record->n_tokens,
                                                    .context_keep = record->context_keep,
                                                    .images = record->images,
                                                    .n_images = record->n_images});
        generation_run(g);
    }
    settings_free(&s);
    record_free(record);
}

void serve_export(Exchange *x)
{
    Upload *upload = store_hold_upload(&x->tenant->store, text_of(x->name));
    if (!upload) {
        export_reply(x);
        return;
    }
    TextBuffer out = {0};
    if (exchange_use_model(x, upload->model))
        write_state(x, upload->state, &out, &x->problem);
    store_release_upload(&x->tenant->store, upload);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        exchange_send(x, HTTP_OK, STATE_TYPE, &out);
}
