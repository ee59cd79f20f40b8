/* The inside of a Checkpoint, and how the readers of each container fill it. */
#ifndef FORMAT_CATALOG_H
#define FORMAT_CATALOG_H

#include "base/json.h"
#include "format/checkpoint.h"

_Static_assert(SIZE_MAX == UINT64_MAX, "sizes in files are 64 bits wide");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files hold little-endian numbers");

enum { MAX_NAME = 1024 }; /* Bytes in a name or key, so that no file can make them costly. */
enum { MAX_TENSORS = 1 << 20, MAX_SETTINGS = 1 << 18 }; /* In all of a model's files. */

typedef struct NamedSetting {
    const char *key;
    Setting value;
    const uint8_t *encoded; /* In a GGUF file: the value's type and bytes. */
    size_t encoded_size;
} NamedSetting;

struct Checkpoint {
    Container container;
    const char *name, *folder, *tower_path;
    Arena arena; /* Names, settings and dense copies. */
    Mapping *files;
    size_t n_files, files_capacity;
    Tensor *tensors;
    size_t n_tensors, tensors_capacity;
    NamedSetting *settings;
    size_t n_settings, settings_capacity;
    bool is_outline;
    bool header_cut_short; /* Reading failed because a GGUF file ends within its header. */
};

/* Takes over `file` even if it fails. */
gander_status catalog_add_file(Checkpoint *checkpoint, Mapping file, gander_error *err);

/* Fails if that many more tensors and settings would pass the limits. */
gander_status catalog_check_room(const Checkpoint *checkpoint, size_t n_tensors, size_t n_settings,
                                 gander_error *err);

/* A checked copy of a tensor's name or a setting's key, which lasts as long as the checkpoint. */
gander_status catalog_name(Checkpoint *checkpoint, const char *text, size_t length,
                           const char **out, gander_error *err);
gander_status catalog_add_tensor(Checkpoint *checkpoint, const Tensor *tensor, gander_error *err);
gander_status catalog_add_setting(Checkpoint *checkpoint, const char *key, Setting value,
                                  gander_error *err);

/* Fails if any two of the tensors from index `first` on, which come from one file, share bytes. */
gander_status catalog_check_disjoint(Checkpoint *checkpoint, size_t first, gander_error *err);

/* Sorts tensors and settings by name, as lookups need, and refuses a name that comes twice. */
gander_status catalog_sort(Checkpoint *checkpoint, gander_error *err);

/* For arrays of strings, or of structs that begin with one. Sorting returns a name that comes
 * twice, or NULL; finding needs a sorted array. */
const char *sort_by_name(void *items, size_t count, size_t size);
const void *find_by_name(const char *name, const void *items, size_t count, size_t size);

/* A tensor is described in steps: its rank, its size from its type and shape, then its place,
 * `offset` bytes into the data that begins at byte `start` of the file. */
gander_status tensor_set_rank(Tensor *tensor, size_t rank, gander_error *err);
gander_status tensor_measure(Tensor *tensor, gander_error *err);
gander_status tensor_place(Tensor *tensor, const Mapping *file, size_t start, size_t offset,
                           gander_error *err);

/* Each reader adds one file's contents to a checkpoint. The caller adds the file's name to any
 * error message. */

/* A GGUF file's place among the shards of its model. A whole model has a count of 0 or 1. */
typedef struct GgufSplit {
    size_t index, count;
    size_t n_tensors; /* In all shards together. */
} GgufSplit;

/* Only the first shard's settings are kept. */
gander_status gguf_read(Checkpoint *checkpoint, const Mapping *file, GgufSplit *split,
                        gander_error *err);
gander_status safetensors_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err);
gander_status pytorch_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err);

/* Adds the leaves of a JSON object as settings, with `prefix` before each key. */
gander_status config_read(Checkpoint *checkpoint, json_object *config, const char *prefix,
                          gander_error *err);

#endif
