#include "settings.h"

#include "tokens.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 4096, MAX_SETTING = 1000, COMPLETION_TOKENS = 16 };

static void read_real(Exchange *x, const char *key, double least, double most, float *value)
{
    *value = (float)field_number(x->json, key, least, most, *value);
}

static void read_whole(Exchange *x, const char *key, int32_t least, int32_t *value)
{
    *value = (int32_t)field_integer(x->json, key, least, INT32_MAX, *value);
}

/* llama-server's penalties look back over this many tokens, and gander's over all of them. */
static void read_penalty_window(Exchange *x, gander_sampling *s)
{
    int64_t window = field_integer(x->json, "repeat_last_n", -1, INT64_MAX, -1);
    size_t context = x->model->info->context;
    bool penalizes = (s->repetition_penalty != 0 && s->repetition_penalty != 1) ||
                     s->presence_penalty != 0 || s->frequency_penalty != 0;
    if (window == 0)
        s->repetition_penalty = s->presence_penalty = s->frequency_penalty = 0;
    else if (window > 0 && penalizes && (!context || (size_t)window < context))
        field_refuse(field_member(x->json, "repeat_last_n"), GANDER_ERROR_UNSUPPORTED,
                     "can be only -1 or 0, as penalties cover the whole context");
}

/* The request comes before the server's options, and those before the model's own settings. */
static void read_sampling(Exchange *x, gander_sampling *s)
{
    *s = x->server->options.sampling;
    read_real(x, "temperature", 0, MAX_SETTING, &s->temperature);
    read_real(x, "top_p", 0, 1, &s->top_p);
    read_real(x, "min_p", 0, 1, &s->min_p);
    read_real(x, "repeat_penalty", 0, MAX_SETTING, &s->repetition_penalty);
    read_real(x, "repetition_penalty", 0, MAX_SETTING, &s->repetition_penalty);
    read_real(x, "presence_penalty", -MAX_SETTING, MAX_SETTING, &s->presence_penalty);
    read_real(x, "frequency_penalty", -MAX_SETTING, MAX_SETTING, &s->frequency_penalty);
    read_real(x, "penalty_decay", 0, 1, &s->penalty_decay);
    read_real(x, "dry_multiplier", 0, MAX_SETTING, &s->dry_multiplier);
    read_real(x, "dry_base", 0, MAX_SETTING, &s->dry_base);
    read_whole(x, "dry_allowed_length", 0, &s->dry_allowed_length);
    read_whole(x, "dry_penalty_last_n", -1, &s->dry_last_n);
    read_real(x, "xtc_probability", 0, 1, &s->xtc_probability);
    read_real(x, "xtc_threshold", 0, 1, &s->xtc_threshold);
    read_whole(x, "top_k", -1, &s->top_k);
    if (s->top_k < 0 && json_member(x->json.value, "top_k")) /* Clients send -1 to turn it off. */
        s->top_k = 0;
    gander_sampling_resolve(x->model->model, s);
    read_penalty_window(x, s);
    s->seed = (uint64_t)field_integer(x->json, "seed", INT64_MIN, INT64_MAX, -1);
    if (s->seed == INT64_MAX) /* Where json-c saturates. */
        s->seed = json_object_get_uint64(json_member(x->json.value, "seed"));
    if (s->seed == GANDER_SEED_FRESH) /* Each choice adds its index to a seed. */
        s->seed = gander_fresh_seed();
}

/* To llama-server, a bias of false bans its token. */
static bool add_bias(const Exchange *x, int64_t token, json_object *value, TextBuffer *biases)
{
    bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    bool bans = json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
    double bias = is_number ? json_object_get_double(value) : bans ? -INFINITY : NAN;
    if (token < 0 || (size_t)token >= x->model->info->vocabulary || !(bias <= 1e30))
        return false;
    text_buffer_add(biases, &(gander_logit_bias){(int32_t)token, (float)bias},
                    sizeof(gander_logit_bias));
    return true;
}

/* llama-server's form. */
static void read_bias_pairs(Exchange *x, Field list, TextBuffer *biases)
{
    for (size_t i = 0; i < field_count(list); i++) {
        json_object *pair = json_object_array_get_idx(list.value, i);
        bool is_pair = json_object_is_type(pair, json_type_array) &&
                       json_object_array_length(pair) == 2 &&
                       json_object_is_type(json_object_array_get_idx(pair, 0), json_type_int);
        if (!is_pair || !add_bias(x, json_object_get_int64(json_object_array_get_idx(pair, 0)),
                                  json_object_array_get_idx(pair, 1), biases))
            field_refuse(list, GANDER_ERROR_ARGUMENT,
                         "must list pairs of a token id below %zu and a number; see its item %zu",
                         x->model->info->vocabulary, i);
    }
}

static void read_biases(Exchange *x, TextBuffer *biases)
{
    if (json_member_of_type(x->json.value, "logit_bias", json_type_array)) {
        read_bias_pairs(x, field_member(x->json, "logit_bias"), biases);
        return;
    }
    Field field = field_optional(x->json, "logit_bias", json_type_object);
    json_object *map = field.value;
    if (!map)
        return;
    struct json_object_iterator at = json_object_iter_begin(map), end = json_object_iter_end(map);
    for (; !json_object_iter_equal(&at, &end) && !has_problem(&x->problem);
         json_object_iter_next(&at)) {
        const char *key = json_object_iter_peek_name(&at);
        if (!*key || key[strspn(key, "0123456789")] ||
            !add_bias(x, strtoll(key, NULL, 10), json_object_iter_peek_value(&at), biases))
            field_refuse(field, GANDER_ERROR_ARGUMENT,
                         "must map token ids below %zu to numbers; see its key \"%.40s\"",
                         x->model->info->vocabulary, key);
    }
}

/* Reads one string or a list of them, and leaves out empty ones. */
static void read_strings(Exchange *x, const char *key, TextBuffer *out)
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
            text_buffer_add(out, &stop.bytes, sizeof stop.bytes);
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

static void read_breakers(Exchange *x, Settings *s)
{
    static const char *const none[1];
    if (!json_member(x->json.value, "dry_sequence_breakers"))
        return;
    read_strings(x, "dry_sequence_breakers", &s->breakers);
    s->sampling.n_dry_breakers = s->breakers.length / sizeof *none;
    s->sampling.dry_breakers = s->breakers.length ? (const char *const *)s->breakers.bytes : none;
}

/* A later key overrides an earlier one. With -1, the server's own limit holds. */
static size_t read_max_tokens(Exchange *x, Routes route)
{
    static const char *const keys[] = {"num_predict",           "n_predict",
                                       "max_new_tokens",        "max_tokens",
                                       "max_completion_tokens", "max_output_tokens"};
    size_t longest = x->server->options.max_tokens, limit = longest;
    bool is_set = false, may_be_zero = route & (ON_COMPLETIONS | ON_MESSAGES);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int64_t given = field_integer(x->json, keys[i], -1, INT64_MAX, -1);
        is_set |= json_member(x->json.value, keys[i]) != NULL;
        limit = given < 0 ? limit : (size_t)given;
        if (given == 0 && !may_be_zero)
            field_refuse(field_member(x->json, keys[i]), GANDER_ERROR_ARGUMENT,
                         "must be 1 or more, or -1 for the server's limit");
    }
    if (json_member_bool(json_member(x->json.value, "prompt_cache_options"), "prewarm", false))
        return 0;
    return is_set || route != ON_COMPLETIONS ? limit : COMPLETION_TOKENS;
}

static void read_ending(Exchange *x, Routes route, Settings *s)
{
    gander_generate_options *o = &s->generate;
    o->max_tokens = read_max_tokens(x, route);
    o->min_tokens = (size_t)field_integer(x->json, "min_tokens", 0, INT64_MAX, 0);
    o->ignore_eos = field_flag(x->json, "ignore_eos", false);
    o->force_close = field_flag(x->json, "force_close", false);
    read_strings(x, "stop", &s->stops);
    read_strings(x, "stop_sequences", &s->stops);
    o->stops = (const char *const *)s->stops.bytes;
    o->n_stops = s->stops.length / sizeof *o->stops;
    Field ids = field_optional(x->json, "stop_token_ids", json_type_array);
    if (field_count(ids) > MAX_STOPS)
        field_refuse(ids, GANDER_ERROR_ARGUMENT, "can have at most %d items", MAX_STOPS);
    if (ids.value)
        read_tokens(x, ids.value, "stop_token_ids", &s->stop_tokens);
    o->stop_tokens = (const int32_t *)s->stop_tokens.bytes;
    o->n_stop_tokens = s->stop_tokens.length / sizeof *o->stop_tokens;
}

/* Anthropic's clients expect the first block to be the answer, unless they ask for a thought. */
gander_thinking settings_default_thinking(const Exchange *x, Routes route)
{
    gander_thinking thinking = x->server->options.thinking;
    return !thinking && route == ON_MESSAGES ? GANDER_THINKING_OFF : thinking;
}

Settings settings_read(Exchange *x, Routes route)
{
    Settings s = {
        .generate = {.size = sizeof s.generate},
        .n = 1,
        .thinking = settings_default_thinking(x, route),
        .store = &x->tenant->store,
    };
    fields_check(x, route);
    s.streams = field_flag(x->json, "stream", false);
    s.salt = tenant_salt(x->tenant, field_text(x->json, "cache_salt"));
    s.start = read_start(x);
    read_sampling(x, &s.sampling);
    read_breakers(x, &s);
    read_biases(x, &s.biases);
    read_ending(x, route, &s);
    if (s.biases.failed || s.stops.failed || s.breakers.failed)
        refuse_for_memory(&x->problem);
    s.sampling.biases = (const gander_logit_bias *)s.biases.bytes;
    s.sampling.n_biases = s.biases.length / sizeof *s.sampling.biases;
    return s;
}

void settings_free(Settings *settings)
{
    text_buffer_free(&settings->biases);
    text_buffer_free(&settings->stops);
    text_buffer_free(&settings->stop_tokens);
    text_buffer_free(&settings->breakers);
    store_release_upload(settings->store, settings->start);
}

void settings_check_chat(Exchange *x)
{
    field_refuse_unsupported(x->json, (const char *[]){"chat_template", NULL});
    if (!field_flag(x->json, "add_generation_prompt", true) &&
        !field_flag(x->json, "continue_final_message", false))
        refuse(&x->problem, PROBLEM_UNSUPPORTED,
               "\"add_generation_prompt\" can be false only with \"continue_final_message\"");
}
