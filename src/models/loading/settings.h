/* Reading a setting that GGUF and config.json name differently. A GGUF key follows the
 * architecture's name, and a config key may be within text_config; either may be NULL. A setting
 * that is absent, and has no default in the model's ModelType, leaves *out alone.
 *
 * Each result is also noted under its GGUF key, so reading a model's settings is what converts
 * them. */
#ifndef MODELS_LOADING_SETTINGS_H
#define MODELS_LOADING_SETTINGS_H

#include "models/architecture.h"

bool is_gguf(const Network *network);
bool is_model_type(const Network *network, const char *name);

/* Records a ContextLimit, unless there is a shorter one. */
void limit_context(Network *network, size_t length, const char *cause);

/* NULL when absent. */
const Setting *find_setting(const Network *network, const char *gguf_key, const char *config_key);
bool config_states(const Network *network, const char *key); /* A default does not count. */
bool setting_lists(const Setting *list, size_t number);      /* False for what is no list. */

/* For a key of config.json that has two names: `alias` if the config states that. */
const char *key_or_alias(const Network *network, const char *key, const char *alias);

gander_status setting_size(Network *network, const char *gguf_key, const char *config_key,
                           size_t *out, gander_error *err);
gander_status setting_real(Network *network, const char *gguf_key, const char *config_key,
                           float *out, gander_error *err);
gander_status setting_flag(Network *network, const char *gguf_key, const char *config_key,
                           bool *out, gander_error *err);
gander_status setting_text(Network *network, const char *gguf_key, const char *config_key,
                           const char **out, gander_error *err);

/* A list with an item for each layer, which is not noted. It is NULL if the setting is absent, or
 * if a GGUF has one value for all layers. */
gander_status setting_by_layer(const Network *network, const char *gguf_key, const char *config_key,
                               const Setting **out, gander_error *err);
size_t size_in_list(const Setting *list, size_t index); /* 0 for what is no size. */

/* These fail unless the result is above 0, so a setting with no default is required. */
gander_status setting_count(Network *network, const char *gguf_key, const char *config_key,
                            size_t *out, gander_error *err);
gander_status setting_positive(Network *network, const char *gguf_key, const char *config_key,
                               float *out, gander_error *err);

/* Notes a size that learn_sizes() took from the tensors. A network without tensors takes the
 * setting instead, or else `fallback`. */
gander_status learned_size(Network *network, const char *gguf_key, const char *config_key,
                           size_t *size, size_t fallback, gander_error *err);

/* Names the network, and begins its fingerprint anew. Where GGUF divides one model_type between two
 * architectures, load() calls this once it knows which, before it hashes any setting. */
void settle_architecture(Network *network, const Architecture *architecture);

/* Adds numbers to the fingerprint, for the settings that change results but no weight's shape.
 * Stored states record it, so an architecture's numbers and their order must never change. */
#define HASH_SETTINGS(network, ...) \
    hash_settings(network, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))
void hash_settings(Network *network, const void *bytes, size_t size);

/* A real as it is hashed: coarsely, since converters' arithmetic differs in the last bits. */
uint16_t coarse(float value);

/* These note a setting that GGUF must state but gander does not read. Keys and values must outlive
 * the network. */
void note(Network *network, const char *gguf_key, Setting value);
void note_wide(Network *network, const char *gguf_key, Setting list); /* Of 64-bit integers. */
void note_size(Network *network, const char *gguf_key, size_t value);

/* Notes a list with a size for each layer. They start at 0, for the caller to fill in. */
gander_status note_sizes_by_layer(Network *network, const char *gguf_key, Setting **sizes,
                                  gander_error *err);

/* Refuses a model whose config.json has another value than the one that gander implements. */
gander_status require_text(Network *network, const char *key, const char *value, gander_error *err);
gander_status require_flag(Network *network, const char *key, bool value, gander_error *err);
gander_status require_size(Network *network, const char *key, size_t value, gander_error *err);
gander_status require_silu(Network *network, const char *key, gander_error *err);

/* Refuses a model that has the setting at all. `what` says what the setting would add. */
gander_status require_absent(const Network *network, const char *gguf_key, const char *config_key,
                             const char *what, gander_error *err);

#endif
