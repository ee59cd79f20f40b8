/* /v1/embeddings. A request's inputs enter the scheduler a few at a time, so that a long list
 * neither fills the queue nor keeps other clients waiting. */
#include "base/base64.h"
#include "base/machine.h"
#include "fields.h"
#include "gander/embedding.h"
#include "http/routes.h"
#include "tokens.h"

#include <stdio.h>

enum { MOST_INPUTS = 2048 }; /* As at OpenAI. */

/* The most bytes of JSON for a number in a list, for one in base64, and around a vector. */
enum { FLOAT_BYTES = 16, BASE64_BYTES = 6, ITEM_BYTES = 80 };

/* An input that has been submitted, and is not written yet. */
typedef struct Slot {
    Exchange *exchange;
    gander_embedding *embedding;
    Ticket ticket;
    bool is_running;
} Slot;

typedef struct EmbeddingRequest {
    Exchange *exchange;
    gander_embedding_options options;
    bool normalizes, is_base64;
    json_object *input;
    bool is_list; /* `input` holds the inputs, and is not one itself. */
    size_t n_inputs, n_tokens, longest, dimensions;

    Mailbox mailbox;
    Slot *slots; /* Input i uses slot i % n_slots. */
    size_t n_slots, n_submitted, n_retired;
    float *values;
    TextBuffer out;
} EmbeddingRequest;

/* The fields of other servers that would change the vectors or their form. */
#define UNSUPPORTED                                                                             \
    "messages", "input_type", "task", "task_type", "instruction", "truncate", "truncation",     \
        "truncate_prompt_tokens", "late_chunking", "output_dimension", "output_dimensionality", \
        "embedding_types", "stream", "state", "lora"
#define NORMALIZERS "normalized", "use_activation", "embd_normalize"
#define FLOAT_TYPES "output_dtype", "embedding_type", "embed_dtype"

static void check_fields(Exchange *x)
{
    static const char *const normalizers[] = {NORMALIZERS}, *const types[] = {FLOAT_TYPES};
    static const char *const known[] = {
        "model",     "input",     "encoding_format",    "dimensions", "prompt", "prompt_name",
        "pooling",   "normalize", "add_special_tokens", "endianness", "user",   "cache_salt",
        UNSUPPORTED, NORMALIZERS, FLOAT_TYPES,          NULL};
    Field json = x->json;
    field_refuse_unsupported(json, (const char *[]){UNSUPPORTED, NULL});
    for (size_t i = 0; i < COUNT_OF(normalizers); i++)
        if (json_member(json.value, normalizers[i]))
            field_refuse(field_member(json, normalizers[i]), GANDER_ERROR_UNSUPPORTED,
                         "is not supported; use \"normalize\"");
    for (size_t i = 0; i < COUNT_OF(types); i++)
        field_choice(field_member(json, types[i]), (const char *[]){"float", "float32", NULL});
    field_choice(field_member(json, "endianness"), (const char *[]){"little", "native", NULL});
    if (!field_flag(json, "add_special_tokens", true))
        field_refuse(field_member(json, "add_special_tokens"), GANDER_ERROR_UNSUPPORTED,
                     "cannot be false; send token ids instead");
    fields_log_unknown(x, known);
}

static void read_fields(EmbeddingRequest *r)
{
    Field json = r->exchange->json, input = field_member(json, "input");
    check_fields(r->exchange);
    r->is_base64 = field_choice(field_member(json, "encoding_format"),
                                (const char *[]){"float", "base64", NULL}) == 1;
    r->normalizes = field_flag(json, "normalize", true);
    r->options = (gander_embedding_options){
        sizeof r->options,
        .prompt_name = field_text(json, "prompt_name").bytes,
        .prompt = field_text(json, "prompt").bytes,
        .pooling = field_text(json, "pooling").bytes,
        .dimensions = (size_t)field_integer(json, "dimensions", 1, INT32_MAX, 0),
        .normalize = json_member(json.value, "normalize") ? &r->normalizes : NULL};
    size_t count = field_count(input);
    r->input = input.value;
    r->is_list =
        count && !json_object_is_type(json_object_array_get_idx(r->input, 0), json_type_int);
    r->n_inputs = r->is_list ? count : 1;
    if (r->n_inputs > MOST_INPUTS)
        field_refuse(input, GANDER_ERROR_ARGUMENT, "has more than %d inputs; send fewer at once",
                     MOST_INPUTS);
}

/* Returns NULL once the exchange has a problem. */
static gander_embedding *create_embedding(const EmbeddingRequest *r, size_t index)
{
    Exchange *x = r->exchange;
    json_object *given = r->is_list ? json_object_array_get_idx(r->input, index) : r->input;
    char path[32], quoted[sizeof path + 2];
    snprintf(path, sizeof path, r->is_list ? "input[%zu]" : "input", index);
    Text text = json_string_text(given);
    TextBuffer ids = {0};
    if (json_object_is_type(given, json_type_array))
        read_tokens(x, given, path, &ids);
    else if (!text.bytes)
        refuse(&x->problem, PROBLEM_INVALID, "\"%s\" must be a string, a list of token ids%s", path,
               r->is_list ? "" : ", or a list of either");
    else if (!x->model->tokenizer)
        encode_text(x, text, 0, &ids); /* This explains that there is no tokenizer. */
    gander_embedding_options options = r->options;
    options.text = text.bytes;
    options.length = text.length;
    options.tokens = (const int32_t *)ids.bytes;
    options.n_tokens = ids.length / sizeof *options.tokens;
    gander_embedding *embedding = NULL;
    gander_error err;
    if (!has_problem(&x->problem) &&
        gander_embedding_create(x->model->model, &options, &embedding, &err)) {
        snprintf(quoted, sizeof quoted, "\"%s\"", path);
        if (err.status != GANDER_ERROR_UNSUPPORTED) /* That one is about the model. */
            error_at(&err, err.status, quoted);
        refuse_for(&x->problem, &err);
    }
    text_buffer_free(&ids);
    return embedding;
}

static bool goes_on(const Exchange *x)
{
    return !has_problem(&x->problem) && !atomic_load(&x->has_left);
}

/* Every input is checked before any is computed. Its tokens are not kept, as making them again
 * costs little beside the model. */
static void measure_inputs(EmbeddingRequest *r)
{
    for (size_t i = 0, count; i < r->n_inputs && goes_on(r->exchange); i++) {
        gander_embedding *embedding = create_embedding(r, i);
        if (!embedding)
            return;
        gander_embedding_tokens(embedding, &count);
        r->n_tokens += count;
        r->longest = max_size(r->longest, count);
        r->dimensions = gander_embedding_dimensions(embedding);
        gander_embedding_free(embedding);
    }
}

/* The size of the response is known by now, so one that cannot fit is refused before any work. */
static void reserve_memory(EmbeddingRequest *r)
{
    enum { TOKEN_COPIES = 3 };
    Exchange *x = r->exchange;
    r->n_slots = min_size(r->n_inputs, x->server->options.scheduler.max_running);
    size_t item = ITEM_BYTES + r->dimensions * (r->is_base64 ? BASE64_BYTES : FLOAT_BYTES);
    size_t tokens = min_size(r->n_tokens, r->n_slots * r->longest);
    size_t slots = r->n_slots * (sizeof(Slot) + x->model->info->width * sizeof(double)) +
                   TOKEN_COPIES * tokens * sizeof(int32_t);
    if (!exchange_charge(x, CHARGE_REPLY, r->n_inputs * item + slots, &x->problem))
        return;
    r->slots = mem_alloc(r->n_slots, sizeof *r->slots);
    r->values = mem_alloc(r->dimensions, sizeof *r->values);
    if (!r->slots || !r->values || !RESERVE(r->out.bytes, r->out.capacity, r->n_inputs * item))
        refuse_for_memory(&x->problem);
}

/* Returns false if the next input must wait. A full queue fails only a request with none in it. */
static bool submit_next(EmbeddingRequest *r)
{
    Exchange *x = r->exchange;
    if (!goes_on(x) || r->n_submitted == min_size(r->n_inputs, r->n_retired + r->n_slots))
        return false;
    Slot *slot = &r->slots[r->n_submitted % r->n_slots];
    *slot = (Slot){x, create_embedding(r, r->n_submitted), {&r->mailbox, slot}, true};
    if (!slot->embedding)
        return false;
    gander_request request = {.size = sizeof request};
    gander_embedding_fill_request(slot->embedding, &request);
    gander_error err;
    if (engine_submit(x->model->engine, request, &slot->ticket, &err) == GANDER_OK) {
        r->n_submitted++;
        return true;
    }
    gander_embedding_free(slot->embedding);
    if (err.status != GANDER_ERROR_BUSY || r->n_submitted == r->n_retired)
        refuse_for(&x->problem, &err);
    return false;
}

static void receive(void *user, const gander_event *event)
{
    Slot *slot = user;
    if (event->error)
        refuse_for(&slot->exchange->problem, event->error);
    if (event->kind == GANDER_EVENT_END)
        slot->is_running = false;
}

static void write_item(EmbeddingRequest *r, size_t index, const gander_embedding *embedding)
{
    gander_error err;
    if (gander_embedding_read(embedding, r->values, &err)) {
        refuse_for(&r->exchange->problem, &err);
        return;
    }
    json_separate(&r->out);
    json_printf(&r->out, "{'object':'embedding','index':%zu,'embedding':", index);
    if (r->is_base64) {
        json_printf(&r->out, "'");
        base64_write(&r->out, r->values, r->dimensions * sizeof *r->values);
        json_printf(&r->out, "'}");
        return;
    }
    for (size_t i = 0; i < r->dimensions; i++)
        json_printf(&r->out, i ? ",%g" : "[%g", r->values[i]);
    json_printf(&r->out, "]}");
}

/* Writes and frees the inputs that have ended, in their order. */
static void retire_inputs(EmbeddingRequest *r)
{
    for (; r->n_retired < r->n_submitted; r->n_retired++) {
        Slot *slot = &r->slots[r->n_retired % r->n_slots];
        if (slot->is_running)
            return;
        if (goes_on(r->exchange))
            write_item(r, r->n_retired, slot->embedding);
        gander_embedding_free(slot->embedding);
    }
}

/* After a problem, or once the client has left, this waits only for the cancelled inputs to end. */
static void compute(EmbeddingRequest *r)
{
    Exchange *x = r->exchange;
    for (;;) {
        while (submit_next(r))
            continue;
        if (r->n_retired == r->n_submitted)
            return;
        for (size_t i = r->n_retired; !goes_on(x) && i < r->n_submitted; i++)
            gander_scheduler_cancel(x->model->scheduler, r->slots[i % r->n_slots].ticket.id);
        bell_wait(&x->bell, seconds_now() + exchange_silence_seconds(x));
        mailbox_deliver(&r->mailbox, receive);
        retire_inputs(r);
    }
}

void serve_embeddings(Exchange *x)
{
    EmbeddingRequest r = {x, .mailbox = {.bell = &x->bell, .lock = MUTEX_INITIALIZER}};
    read_fields(&r);
    measure_inputs(&r);
    if (goes_on(x))
        reserve_memory(&r);
    json_printf(&r.out, "{'object':'list','model':%s,'data':[", x->model->name);
    compute(&r);
    json_printf(&r.out, "],'usage':{'prompt_tokens':%zu,'total_tokens':%zu}}", r.n_tokens,
                r.n_tokens);
    snprintf(x->logged_details, sizeof x->logged_details, " inputs=%zu prompt=%zu", r.n_inputs,
             r.n_tokens);
    free(r.slots);
    free(r.values);
    if (atomic_load(&x->has_left))
        text_buffer_free(&r.out);
    else
        exchange_answer(x, &r.out);
}
