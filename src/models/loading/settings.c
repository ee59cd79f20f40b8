#include "models/loading/settings.h"

#include "quant/half.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

typedef struct Key {
    char text[128];           /* Empty where this container has none. */
    const Checkpoint *holder; /* The model's own settings, or its type's defaults. */
} Key;

bool is_gguf(const Network *network)
{
    return checkpoint_container(network->checkpoint) == CONTAINER_GGUF;
}

/* A null in the config says that there is no such value, so no default replaces it. */
static bool is_null(const Network *network, const char *config_key)
{
    char outer[sizeof(Key) + 32], inner[sizeof outer];
    snprintf(outer, sizeof outer, NULL_PREFIX "%s", config_key);
    snprintf(inner, sizeof inner, NULL_PREFIX "text_config.%s", config_key);
    return checkpoint_setting(network->checkpoint, outer) ||
           checkpoint_setting(network->checkpoint, inner);
}

static Key key_for(const Network *network, const char *gguf_key, const char *config_key)
{
    Key key = {"", network->checkpoint};
    if (is_gguf(network) && gguf_key) {
        snprintf(key.text, sizeof key.text, "%s.%s", network->architecture->name, gguf_key);
    } else if (!is_gguf(network) && config_key) {
        snprintf(key.text, sizeof key.text, "text_config.%s", config_key);
        if (!checkpoint_setting(key.holder, key.text))
            snprintf(key.text, sizeof key.text, "%s", config_key);
        if (network->defaults && !checkpoint_setting(key.holder, key.text) &&
            !is_null(network, config_key))
            key.holder = network->defaults;
    }
    return key;
}

const Setting *find_setting(const Network *network, const char *gguf_key, const char *config_key)
{
    Key key = key_for(network, gguf_key, config_key);
    return *key.text ? checkpoint_setting(key.holder, key.text) : NULL;
}

bool config_states(const Network *network, const char *key)
{
    return find_setting(network, NULL, key) &&
           key_for(network, NULL, key).holder == network->checkpoint;
}

const char *key_or_alias(const Network *network, const char *key, const char *alias)
{
    return config_states(network, alias) ? alias : key;
}

bool is_model_type(const Network *network, const char *name)
{
    return strcmp(network->model_type, name) == 0;
}

void limit_context(Network *network, size_t length, const char *cause)
{
    if (length && (!network->limit.length || length < network->limit.length))
        network->limit = (ContextLimit){length, cause};
}

bool setting_lists(const Setting *list, size_t number)
{
    for (size_t i = 0; list && list->kind == SETTING_LIST && i < list->length; i++)
        if (list->items[i].kind == SETTING_INTEGER && list->items[i].integer == (int64_t)number)
            return true;
    return false;
}

void note(Network *network, const char *gguf_key, Setting value)
{
    size_t at = 0;
    while (gguf_key && at < network->n_notes && strcmp(network->notes[at].key, gguf_key) != 0)
        at++;
    if (!gguf_key || at == MAX_NOTES)
        return;
    network->notes[at] = (Note){gguf_key, value};
    network->n_notes = max_size(network->n_notes, at + 1);
}

void note_wide(Network *network, const char *gguf_key, Setting list)
{
    note(network, gguf_key, list);
    for (Note *each = network->notes; each < network->notes + network->n_notes; each++)
        each->is_wide |= strcmp(each->key, gguf_key) == 0;
}

void note_size(Network *network, const char *gguf_key, size_t value)
{
    note(network, gguf_key, (Setting){SETTING_INTEGER, .integer = (int64_t)value});
}

gander_status setting_size(Network *network, const char *gguf_key, const char *config_key,
                           size_t *out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    if (*key.text)
        TRY(checkpoint_size(key.holder, key.text, out, err));
    note_size(network, gguf_key, *out);
    return GANDER_OK;
}

gander_status setting_real(Network *network, const char *gguf_key, const char *config_key,
                           float *out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    double value = *out;
    if (*key.text)
        TRY(checkpoint_real(key.holder, key.text, &value, err));
    if (fabs(value) > FLT_MAX)
        return FAIL(err, GANDER_ERROR_FORMAT, "setting %s is too large; " CORRECT_SETTINGS,
                    key.text);
    *out = (float)value;
    note(network, gguf_key, (Setting){SETTING_REAL, .real = value});
    return GANDER_OK;
}

gander_status setting_flag(Network *network, const char *gguf_key, const char *config_key,
                           bool *out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    if (*key.text)
        TRY(checkpoint_bool(key.holder, key.text, out, err));
    note(network, gguf_key, (Setting){SETTING_BOOL, .integer = *out});
    return GANDER_OK;
}

gander_status setting_text(Network *network, const char *gguf_key, const char *config_key,
                           const char **out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    if (*key.text)
        TRY(checkpoint_string(key.holder, key.text, out, err));
    note(network, gguf_key, (Setting){SETTING_STRING, strlen(*out), .string = *out});
    return GANDER_OK;
}

gander_status setting_by_layer(const Network *network, const char *gguf_key, const char *config_key,
                               const Setting **out, gander_error *err)
{
    const Setting *list = find_setting(network, gguf_key, config_key);
    *out = list && is_gguf(network) && list->kind != SETTING_LIST ? NULL : list;
    if (*out && (list->kind != SETTING_LIST || list->length < network->n_layers))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s does not list %zu layers; " CORRECT_SETTINGS,
                    key_for(network, gguf_key, config_key).text, network->n_layers);
    return GANDER_OK;
}

size_t size_in_list(const Setting *list, size_t index)
{
    const Setting *item = &list->items[index];
    return item->kind == SETTING_INTEGER && item->integer > 0 ? (size_t)item->integer : 0;
}

gander_status note_sizes_by_layer(Network *network, const char *gguf_key, Setting **sizes,
                                  gander_error *err)
{
    *sizes = arena_alloc(&network->arena, network->n_layers, sizeof **sizes);
    if (!*sizes)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < network->n_layers; i++)
        (*sizes)[i] = (Setting){SETTING_INTEGER};
    note(network, gguf_key, (Setting){SETTING_LIST, network->n_layers, .items = *sizes});
    return GANDER_OK;
}

static gander_status not_positive(const Network *network, const char *gguf_key,
                                  const char *config_key, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_FORMAT, "setting %s %s; " CORRECT_SETTINGS,
                key_for(network, gguf_key, config_key).text,
                find_setting(network, gguf_key, config_key) ? "must be above 0" : "is missing");
}

gander_status setting_count(Network *network, const char *gguf_key, const char *config_key,
                            size_t *out, gander_error *err)
{
    TRY(setting_size(network, gguf_key, config_key, out, err));
    return *out > 0 ? GANDER_OK : not_positive(network, gguf_key, config_key, err);
}

gander_status setting_positive(Network *network, const char *gguf_key, const char *config_key,
                               float *out, gander_error *err)
{
    TRY(setting_real(network, gguf_key, config_key, out, err));
    return *out >= FLT_MIN ? GANDER_OK : not_positive(network, gguf_key, config_key, err);
}

gander_status learned_size(Network *network, const char *gguf_key, const char *config_key,
                           size_t *size, size_t fallback, gander_error *err)
{
    if (network->invented) {
        *size = fallback;
        TRY(setting_count(network, NULL, config_key, size, err));
    }
    note_size(network, gguf_key, *size);
    return GANDER_OK;
}

void settle_architecture(Network *network, const Architecture *a)
{
    network->architecture = a;
    network->settings_hash = XXH3_64bits(a->name, strlen(a->name));
}

void hash_settings(Network *network, const void *bytes, size_t size)
{
    network->settings_hash = XXH3_64bits_withSeed(bytes, size, network->settings_hash);
}

uint16_t coarse(float value)
{
    return bf16_from_float(value);
}

gander_status require_text(Network *network, const char *key, const char *value, gander_error *err)
{
    const char *found = value;
    TRY(setting_text(network, NULL, key, &found, err));
    if (strcmp(found, value) != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s is \"%s\"; gander runs %s only with \"%s\"", key, found,
                    network->architecture->name, value);
    return GANDER_OK;
}

gander_status require_silu(Network *network, const char *key, gander_error *err)
{
    return require_text(network, key, "swish", NULL) ? require_text(network, key, "silu", err)
                                                     : GANDER_OK;
}

gander_status require_flag(Network *network, const char *key, bool value, gander_error *err)
{
    static const char *const words[] = {"false", "true"};
    bool found = value;
    TRY(setting_flag(network, NULL, key, &found, err));
    if (found != value)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "setting %s is %s; gander runs %s only with %s",
                    key, words[found], network->architecture->name, words[value]);
    return GANDER_OK;
}

gander_status require_size(Network *network, const char *key, size_t value, gander_error *err)
{
    size_t found = value;
    TRY(setting_size(network, NULL, key, &found, err));
    if (found != value)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s is %zu; gander runs %s only with %zu", key, found,
                    network->architecture->name, value);
    return GANDER_OK;
}

gander_status require_absent(const Network *network, const char *gguf_key, const char *config_key,
                             const char *what, gander_error *err)
{
    if (find_setting(network, gguf_key, config_key))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s gives %s; gander runs %s only without",
                    key_for(network, gguf_key, config_key).text, what, network->architecture->name);
    return GANDER_OK;
}
