#include "models/settings.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

typedef struct Key {
    char text[128]; /* Empty where this container has none. */
} Key;

bool is_gguf(const Network *network)
{
    return checkpoint_container(network->checkpoint) == CONTAINER_GGUF;
}

static Key key_for(const Network *network, const char *gguf_key, const char *config_key)
{
    Key key = {""};
    if (is_gguf(network) && gguf_key)
        snprintf(key.text, sizeof key.text, "%s.%s", network->architecture->name, gguf_key);
    else if (!is_gguf(network) && config_key)
        snprintf(key.text, sizeof key.text, "%s", config_key);
    return key;
}

static gander_status not_positive(const Network *network, const Key *key, gander_error *err)
{
    return FAIL(
        err, GANDER_ERROR_FORMAT, "setting %s %s; download or convert the model again", key->text,
        checkpoint_setting(network->checkpoint, key->text) ? "must be above 0" : "is missing");
}

gander_status setting_size(const Network *network, const char *gguf_key, const char *config_key,
                           size_t *out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    return *key.text ? checkpoint_size(network->checkpoint, key.text, out, err) : GANDER_OK;
}

gander_status setting_text(const Network *network, const char *gguf_key, const char *config_key,
                           const char **out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    return *key.text ? checkpoint_string(network->checkpoint, key.text, out, err) : GANDER_OK;
}

gander_status setting_count(const Network *network, const char *gguf_key, const char *config_key,
                            size_t *out, gander_error *err)
{
    TRY(setting_size(network, gguf_key, config_key, out, err));
    Key key = key_for(network, gguf_key, config_key);
    return *out > 0 ? GANDER_OK : not_positive(network, &key, err);
}

gander_status setting_positive(const Network *network, const char *gguf_key, const char *config_key,
                               float *out, gander_error *err)
{
    Key key = key_for(network, gguf_key, config_key);
    double value = *out;
    if (*key.text)
        TRY(checkpoint_real(network->checkpoint, key.text, &value, err));
    if (value < FLT_MIN || value > FLT_MAX)
        return not_positive(network, &key, err);
    *out = (float)value;
    return GANDER_OK;
}

gander_status require_text(const Network *network, const char *key, const char *value,
                           gander_error *err)
{
    const char *found = value;
    TRY(setting_text(network, NULL, key, &found, err));
    if (strcmp(found, value) != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s is \"%s\"; gander runs %s only with \"%s\"", key, found,
                    network->architecture->name, value);
    return GANDER_OK;
}

gander_status require_true(const Network *network, const char *key, gander_error *err)
{
    bool found = true;
    TRY(checkpoint_bool(network->checkpoint, key, &found, err));
    if (!found)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s is false; gander runs %s only with true", key,
                    network->architecture->name);
    return GANDER_OK;
}
