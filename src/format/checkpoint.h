/* A model's files behind one view: tensors by name and settings by key, whatever the container.
 * Files are mapped, never executed. All that a Checkpoint hands out lasts until it is closed. */
#ifndef FORMAT_CHECKPOINT_H
#define FORMAT_CHECKPOINT_H

#include "base/file.h"
#include "gander/tensor.h"
#include "quant/quant.h"

typedef struct Checkpoint Checkpoint;

typedef enum Container { CONTAINER_GGUF, CONTAINER_SAFETENSORS, CONTAINER_PYTORCH } Container;

/* Dense and row-major, outermost dimension first in every container. Its bytes are known to lie
 * inside the file, but have no alignment. type_info(type) is never NULL. */
typedef struct Tensor {
    const char *name;
    DataType type;
    size_t rank, shape[GANDER_MAX_RANK];
    size_t n_values;
    const uint8_t *data;
    size_t size; /* In bytes. */
} Tensor;

typedef enum SettingKind {
    SETTING_BOOL,
    SETTING_INTEGER,
    SETTING_REAL,
    SETTING_STRING,
    SETTING_LIST,
} SettingKind;

#define NULL_PREFIX "__null__."

/* A GGUF value, or a leaf of config.json. Nested keys are joined with dots, as in
 * "rope_scaling.factor"; the key of a null follows NULL_PREFIX; generation_config.json's keys
 * follow "generation_config.", and those in the first safetensors file's header follow
 * "__metadata__.". Inside a list, an object or a null reads as an empty list. */
typedef struct Setting {
    SettingKind kind;
    size_t length; /* Of a string, in bytes, or of a list. */
    union {
        int64_t integer; /* A bool is 0 or 1. */
        double real;
        const char *string; /* Ends in NUL, and may hold others. */
        const struct Setting *items;
    };
} Setting;

/* Opens a file or a folder. Any shard of a split model brings the others, and a safetensors or
 * PyTorch file brings the config.json beside it, unless it is a bare .pth or .st. */
gander_status checkpoint_open(const char *path, Checkpoint **out, gander_error *err);

/* Opens one file that is already in memory, and takes over `bytes` even if it fails. `config` is
 * the text of a config.json, or NULL. */
gander_status checkpoint_open_bytes(Mapping bytes, const char *name, const char *config,
                                    Checkpoint **out, gander_error *err);

/* The settings in the text of a config.json, with no tensors. */
gander_status checkpoint_open_config(const char *config, const char *name, Checkpoint **out,
                                     gander_error *err);

/* A stand-in for a file of weights that has not been downloaded: its header, and then zeros. */
typedef struct Outline {
    Mapping bytes;
    const char *name;
} Outline;

/* Opens the model that would be at `path`, from outlines of all its shards and the settings
 * beside it. It takes over the mapping of each outline that it reaches, and zeroes that field. */
gander_status checkpoint_open_outline(const char *path, Outline *outlines, size_t count,
                                      Checkpoint **out, gander_error *err);

/* Given the `start` of a GGUF or safetensors file, guesses how many bytes hold its header. Fetch
 * that many and ask again, until the answer is no more than start->size. */
size_t header_size_guess(const Mapping *start);

void checkpoint_close(Checkpoint *checkpoint);

bool checkpoint_is_outline(const Checkpoint *checkpoint);  /* Its tensors then hold zeros. */
bool checkpoint_lacks_table(const Checkpoint *checkpoint); /* Its GGUF settings name one. */
Container checkpoint_container(const Checkpoint *checkpoint);
const char *checkpoint_name(const Checkpoint *checkpoint);   /* The path or name given. */
const char *checkpoint_folder(const Checkpoint *checkpoint); /* NULL if opened from bytes. */

/* The file of its vision tower, if the store that it came from names one; or else NULL. */
const char *checkpoint_tower_path(const Checkpoint *checkpoint);

/* Fails if one of its files has changed since it was opened, so that what was read is void. */
gander_status checkpoint_check_unchanged(const Checkpoint *checkpoint, gander_error *err);

/* All tensors, as one array in the order of their names. */
const Tensor *checkpoint_tensors(const Checkpoint *checkpoint, size_t *count);

/* NULL when absent. */
const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name);
const Setting *checkpoint_setting(const Checkpoint *checkpoint, const char *key);

/* These leave *out alone when the key is absent, and fail, naming it, when it has another kind.
 * A size is an integer from 0 to INT32_MAX; a real may be written as an integer, and is finite.
 * Their messages do not name the checkpoint. */
gander_status checkpoint_size(const Checkpoint *checkpoint, const char *key, size_t *out,
                              gander_error *err);
gander_status checkpoint_real(const Checkpoint *checkpoint, const char *key, double *out,
                              gander_error *err);
gander_status checkpoint_bool(const Checkpoint *checkpoint, const char *key, bool *out,
                              gander_error *err);
gander_status checkpoint_string(const Checkpoint *checkpoint, const char *key, const char **out,
                                gander_error *err);

/* Says that some of a tensor's bytes have been copied, so they need not stay in memory. */
void checkpoint_release(const Checkpoint *checkpoint, const void *from, size_t size);

/* The same for all of its files, which stay open. */
void checkpoint_release_all(const Checkpoint *checkpoint);

/* Fails, with advice, if `bytes` are what a failed download leaves: nothing, a Git LFS pointer or
 * a web page. */
gander_status check_download(const Mapping *bytes, const char *name, gander_error *err);

/* Reads a JSON file that a model may have, and leaves *out NULL if it is missing. A NULL `path`
 * means that there was no memory for it. Even after a failure, the caller releases *out. */
struct json_object;
gander_status read_optional_json(const char *path, bool must_be_utf8, struct json_object **out,
                                 gander_error *err);

/* Whether `bytes` begin as one of the containers does, and if so, which. */
bool recognise_container(const Mapping *bytes, Container *out);

#endif
