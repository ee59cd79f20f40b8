/* Ollama's store of models, which gander only reads.
 *
 *     manifests/HOST/NAMESPACE/MODEL/TAG   JSON that lists the model's layers by their digests
 *     blobs/sha256-HASH                    the content of a layer
 */
#ifndef HUB_OLLAMA_H
#define HUB_OLLAMA_H

#include "format/checkpoint.h"
#include "gander/hub.h"
#include "hub/name.h"

enum { OLLAMA_HOST, OLLAMA_NAMESPACE, OLLAMA_MODEL, OLLAMA_TAG, N_OLLAMA_PARTS };
enum { MAX_OLLAMA_PART = 255 };

#define OLLAMA_SCHEME "ollama://"

typedef struct OllamaName {
    char parts[N_OLLAMA_PARTS][MAX_OLLAMA_PART + 1]; /* With Ollama's defaults filled in. */
    bool has_host;
} OllamaName;

/* Reads [ollama://][[HOST/]NAMESPACE/]MODEL[:TAG]. No part of a valid name can leave a folder. */
bool ollama_name_parse(const char *text, OllamaName *out);

/* Where a model's manifest is. */
typedef struct OllamaEntry {
    Path store, manifest;
} OllamaEntry;

/* Sets out->manifest, or leaves it empty if no store has the name. Letter case does not matter. */
gander_status ollama_find(const OllamaName *name, OllamaEntry *out, gander_error *err);

/* The paths of the layers that gander uses. Each is empty if the model has no such layer. */
typedef struct OllamaModel {
    Path weights, params, system, projector;
} OllamaModel;

/* Fails unless the manifest is sound, and gives a complete GGUF file that needs no adapter. */
gander_status ollama_read(const OllamaEntry *entry, OllamaModel *out, gander_error *err);

/* Adds the sampling parameters to the model's checkpoint, as if a generation_config.json had them,
 * and the system prompt under this key. It also names the projector as the vision tower. */
#define KEY_SYSTEM_PROMPT "__ollama__.system"
gander_status ollama_add_settings(const OllamaModel *model, Checkpoint *checkpoint,
                                  gander_error *err);

/* As gander_list_models(), for Ollama's stores alone. */
gander_status ollama_list(gander_model_visitor visit, void *user, gander_error *err);

#endif
