#include "settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 4096, MAX_SETTING = 1000 };

static void read_real(Exchange *x, const char *key, double least, double most, float *value)
{
    *value = (float)field_number(x->json, key, least, most, *value);
}

/* The request comes before the server's options, and those before the model's own settings. */
static void read_sampling(Exchange *x, gander_sampling *s)
{
    *s = x->server->options.sampling;
    read_real(x, "temperature", 0, MAX_SETTING, &s->temperature);
    read_real(x, "top_p", 0, 1, &s->top_p);
    read_real(x, "min_p", 0, 1, &s->min_p);
    read_real(x, "repetition_penalty", 0, MAX_SETTING, &s->repetition_penalty);
    read_real(x, "presence_penalty", -MAX_SETTING, MAX_SETTING, &s->presence_penalty);
    read_real(x, "frequency_penalty", -MAX_SETTING, MAX_SETTING, &s->frequency_penalty);
    read_real(x, "penalty_decay", 0, 1, &s->penalty_decay);
    s->top_k = (int32_t)field_integer(x->json, "top_k", -1, INT32_MAX, s->top_k);
    if (s->top_k < 0 && json_member(x->json.value, "top_k")) /* Clients send -1 to turn it off. */
        s->top_k = 0;
    gander_sampling_resolve(x->model->model, s);
    s->seed = (uint64_t)field_integer(x->json, "seed", INT64_MIN, INT64_MAX, -1);
    if (s->seed == INT64_MAX) /* Where json-c saturates. */
        s->seed = json_object_get_uint64(json_member(x->json.value, "seed"));
    if (s->seed == GANDER_SEED_FRESH) /* Each choice adds its index to a seed. */
        s->seed = gander_fresh_seed();
}

static void read_biases(Exchange *x, TextBuffer *biases)
{
    Field field = field_optional(x->json, "logit_bias", json_type_object);
    json_object *map = field.value;
    if (!map)
        return;
    size_t vocabulary = x->model->info->vocabulary;
    struct json_object_iterator at = json_object_iter_begin(map), end = json_object_iter_end(map);
    for (; !json_object_iter_equal(&at, &end) && !has_problem(&x->problem);
         json_object_iter_next(&at)) {
        const char *key = json_object_iter_peek_name(&at);
        json_object *value = json_object_iter_peek_value(&at);
        unsigned long token = strtoul(key, NULL, 10);
        bool is_number = json_object_is_type(value, json_type_int) ||
                         json_object_is_type(value, json_type_double);
        double bias = is_number ? json_object_get_double(value) : NAN;
        if (!*key || key[strspn(key, "0123456789")] || token >= vocabulary || !(bias <= 1e30))
            field_refuse(field, GANDER_ERROR_ARGUMENT,
                         "must map token ids below %zu to numbers; see its key \"%.40s\"",
                         vocabulary, key);
        else
            text_buffer_add(biases, &(gander_logit_bias){(int32_t)token, (float)bias},
                            sizeof(gander_logit_bias));
    }
}

static void read_stops(Exchange *x, const char *key, TextBuffer *stops)
{
    Field given = field_member(x->json, key);
    bool is_list = json_object_is_type(given.value, json_type_array);
    size_t count = is_list ? field_count(given) : given.value != NULL;
    for (size_t i = 0; i < count && !has_problem(&x->problem); i++) {
        Text stop =
            json_string_text(is_list ? json_object_array_get_idx(given.value, i) : given.value);
        if (!stop.bytes || count > MAX_STOPS || stop.length > MAX_STOP_BYTES ||
            strlen(stop.bytes) != stop.length)
            field_refuse(given, GANDER_ERROR_ARGUMENT,
                         "must be up to %d strings, each of up to %d bytes and without NUL",
                         MAX_STOPS, MAX_STOP_BYTES);
        else if (stop.length)
            text_buffer_add(stops, &stop.bytes, sizeof stop.bytes);
    }
}

static Upload *read_start(Exchange *x)
{
    Text id = field_text(x->json, "state");
    Upload *upload = id.bytes ? store_hold_upload(&x->tenant->store, id) : NULL;
    if (id.bytes && !upload)
        refuse(&x->problem, PROBLEM_NOT_FOUND,
               "\"state\" is \"%.80s\", which is not uploaded; POST its file to /v1/states",
               id.bytes);
    if (upload && upload->model != x->model)
        refuse(&x->problem, PROBLEM_INVALID, "\"state\" was uploaded for the model %s, not for %s",
               upload->model->name, x->model->name);
    return upload;
}

Settings settings_read(Exchange *x, const char *stop_key)
{
    Settings s = {
        .sampling = {.size = sizeof s.sampling},
        .generate = {.size = sizeof s.generate, .max_tokens = x->server->options.max_tokens},
        .n = 1,
        .thinking = x->server->options.thinking,
        .store = &x->tenant->store,
    };
    s.streams = field_flag(x->json, "stream", false);
    s.generate.ignore_eos = field_flag(x->json, "ignore_eos", false);
    s.generate.force_close = field_flag(x->json, "force_close", false);
    s.salt = tenant_salt(x->tenant, field_text(x->json, "cache_salt"));
    s.start = read_start(x);
    read_sampling(x, &s.sampling);
    read_biases(x, &s.biases);
    if (stop_key)
        read_stops(x, stop_key, &s.stops);
    if (s.biases.failed || s.stops.failed)
        refuse_for_memory(&x->problem);
    s.sampling.biases = (const gander_logit_bias *)s.biases.bytes;
    s.sampling.n_biases = s.biases.length / sizeof *s.sampling.biases;
    s.generate.stops = (const char *const *)s.stops.bytes;
    s.generate.n_stops = s.stops.length / sizeof *s.generate.stops;
    return s;
}

void settings_free(Settings *settings)
{
    text_buffer_free(&settings->biases);
    text_buffer_free(&settings->stops);
    store_release_upload(settings->store, settings->start);
}

void settings_read_limit(Exchange *x, Settings *s, const char *key, size_t least)
{
    s->generate.max_tokens = (size_t)field_integer(x->json, key, (int64_t)least, INT64_MAX,
                                                   (int64_t)s->generate.max_tokens);
}

/* These models either think or do not, so the levels of effort come down to off and on. */
void settings_read_effort(Settings *s, Field effort)
{
    enum { FIRST_THAT_THINKS = 2 };
    static const char *const levels[] = {"none", "minimal", "low", "medium",
                                         "high", "xhigh",   "max", NULL};
    int level = field_choice(effort, levels);
    if (level >= 0)
        s->thinking = level >= FIRST_THAT_THINKS ? GANDER_THINKING_ON : GANDER_THINKING_OFF;
}

void settings_read_chat(Exchange *x, Settings *s)
{
    settings_read_effort(s, field_member(x->json, "reasoning_effort"));
    field_refuse_unsupported(x->json, (const char *[]){"chat_template", NULL});
    if (!field_flag(x->json, "add_generation_prompt", true) &&
        !field_flag(x->json, "continue_final_message", false))
        refuse(&x->problem, PROBLEM_UNSUPPORTED,
               "\"add_generation_prompt\" can be false only with \"continue_final_message\"");
}
