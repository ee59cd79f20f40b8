/* Reading a setting that GGUF and config.json name differently. A GGUF key follows the
 * architecture's name; either key may be NULL. An absent setting leaves *out alone. */
#ifndef MODELS_SETTINGS_H
#define MODELS_SETTINGS_H

#include "models/architecture.h"

bool is_gguf(const Network *network);

gander_status setting_size(const Network *network, const char *gguf_key, const char *config_key,
                           size_t *out, gander_error *err);
gander_status setting_text(const Network *network, const char *gguf_key, const char *config_key,
                           const char **out, gander_error *err);

/* These fail unless the result is above 0, so a setting with no default is required. */
gander_status setting_count(const Network *network, const char *gguf_key, const char *config_key,
                            size_t *out, gander_error *err);
gander_status setting_positive(const Network *network, const char *gguf_key, const char *config_key,
                               float *out, gander_error *err);

/* Refuses a model whose config.json has another value than the one that gander implements. */
gander_status require_text(const Network *network, const char *key, const char *value,
                           gander_error *err);
gander_status require_true(const Network *network, const char *key, gander_error *err);

#endif
