/* What a model's files are called. These functions work on names alone and never resolve a link,
 * because in a hub cache a file's neighbours are beside the link and not beside its target. */
#ifndef FORMAT_NAMES_H
#define FORMAT_NAMES_H

#include "base/file.h"

#define INDEX_SUFFIX ".index.json"

/* Whether `path` ends as a file of weights does. */
bool names_weights(const char *path);

/* The same, but for .bin, which many files of other kinds end in too. */
bool could_be_model(const char *path);

/* The names that transformers gives to weights, best first. */
extern const char *const usual_weights[4];

enum { MAX_MODULES = 16 }; /* In the modules.json of sentence-transformers. */

/* The parts of a path like "folder/model-00002-of-00003.gguf". */
typedef struct ShardName {
    const char *path;
    int stem_length;      /* Of "folder/model". */
    size_t number, count; /* From 1. */
    const char *extension;
} ShardName;

bool shard_name_parse(const char *path, ShardName *out);

/* Whether `path` is `whole`, is inside it, or is another of its shards. Any is a part of "". */
bool is_part_of(const char *path, const char *whole);

/* These make paths in `arena`, and return NULL when out of memory. */
const char *shard_path(Arena *arena, const ShardName *shard, size_t number);
const char *shard_index_path(Arena *arena, const ShardName *shard);

/* The path of the model, or of its index or one of its shards, in a folder. */
gander_status folder_find_model(Arena *arena, const char *folder, const char **out,
                                gander_error *err);

/* A companion is a file that is published beside a model, in its format, but is no model: a draft
 * head, vision projector, importance matrix or adapter. Until one is opened, only its name and size
 * give it away. */

/* Whether the file's name leaves no doubt, as "mmproj-F16.gguf" and "mtp-goose.gguf" do. */
bool is_companion(const char *path);

#define DRAFT_HEAD_FOLDER "MTP/" /* Some repositories keep their heads in this subfolder. */

/* How well the file `name` suits as the draft head of the model's file. It is 0 unless it is
 * mtp-STEM.gguf or mtp-STEM-TYPE.gguf and `model_name` begins with STEM, and more if the types
 * agree. */
size_t draft_head_affinity(const char *model_name, const char *name);

#define TABLE_PREFIX "ple-"

/* The same for a file of the model's table of per-layer embeddings, which begins with
 * TABLE_PREFIX. The model's name may begin with "no-ple-". */
size_t table_affinity(const char *model_name, const char *name);

#define TOWER_PREFIX "mmproj-"

/* How well the file `name` suits as the vision tower of the model's file. It is 0 unless it is an
 * mmproj GGUF that names this model or none. TOWER_PREFIX and then `model_name` is best. Next come
 * those that name the model, and then the nameless, each in the order F16, BF16, Q8_0, F32. */
size_t tower_affinity(const char *model_name, const char *name);

/* Repositories keep a model of several shards in a folder that is named for its type, as in
 * "Q8_0/goose-Q8_0-00001-of-00002.gguf", and the tower above that. */
bool is_in_folder_of_its_type(const char *model_path);

/* As tower_affinity(), for two paths from the same root. A tower must be beside the model, or less
 * well, above a folder of its type. */
size_t tower_path_affinity(const char *model_path, const char *path);

typedef enum Verdict {
    VERDICT_COMPANION,
    VERDICT_DOUBTFUL, /* Its name suggests a companion, but it is as large as a model. */
    VERDICT_MODEL,
} Verdict;

typedef struct Candidate {
    const char *path;
    uint64_t size; /* Of all its parts. */
    Verdict verdict;
    unsigned words, bits; /* For judge_candidates(). A sure companion has 0 bits. */
} Candidate;

/* Gives each candidate a verdict by comparing it with the others. "goose-MTP-Q8_0.gguf" is a draft
 * head beside "goose-Q8_0.gguf", but a model among others of its size that all say "MTP". Words
 * that occur in `asked`, which may be NULL, are ignored. */
void judge_candidates(Candidate *candidates, size_t count, const char *asked);

/* The advice for a place that holds only companions. */
#define ONLY_COMPANIONS                                                                         \
    "a draft head, projector, importance matrix or adapter, which is no model by itself; name " \
    "the model that it belongs to, or one that the adapter is merged into"

#endif
