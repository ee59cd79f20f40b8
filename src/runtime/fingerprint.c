/* A fingerprint is a number that tells one model from another, whatever container holds it and
 * however it is run. Stored states record it, so it must not change between releases.
 *
 * It has two parts. The sample covers the settings and a few rows of each weight, and is taken as
 * the model loads. The sum covers every row, and is taken only once someone asks. A table
 * is too large to read whole, so it counts only in the sample. */
#include "runtime/model.h"

#include "base/pool.h"
#include "base/random.h"
#include "base/thread.h"
#include "format/catalog.h"
#include "models/loading/settings.h"
#include "quant/half.h"

#include <stdatomic.h>
#include <string.h>
#define XXH_INLINE_ALL /* Much faster on long rows than the shared library. */
#include <xxhash.h>

enum { FEWEST_SAMPLES = 8, MOST_SAMPLES = 64 }; /* Rows of a matrix, or of a stack of them. */

#define HASH_SIZES(seed, ...) \
    XXH3_64bits_withSeed((uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}), seed)

static uint64_t hash_row(uint64_t seed, const Binding *b, size_t index, float *row)
{
    const Weight *w = &b->weight;
    binding_read(b, index / w->rows, index % w->rows, 1, row);
    for (size_t i = 0; w->is_vector && i < w->columns; i++)
        row[i] = bf16_to_float(coarse(row[i]));
    return XXH3_64bits_withSeed(row, w->columns * sizeof *row, seed);
}

/* How a table is divided into shards makes no difference. */
static uint64_t hash_table(const Binding *b, float *row)
{
    uint64_t hash = HASH_SIZES(0, b->form.layer, b->table_rows, b->weight.columns);
    for (size_t i = 0; i < MOST_SAMPLES; i++)
        hash = hash_row(hash, b, (2 * i + 1) * b->table_rows / (2 * MOST_SAMPLES), row);
    return hash;
}

static uint64_t hash_weight(const Network *network, const Binding *b, float *row)
{
    if (b->role == ROLE_TABLE)
        return hash_table(b, row);
    const Weight *w = &b->weight;
    size_t n_rows = w->count * w->rows;
    size_t n_samples = min_size(n_rows, min_size(max_size(w->count, FEWEST_SAMPLES), MOST_SAMPLES));
    uint64_t hash = HASH_SIZES(0, b->form.layer, w->count, w->rows, w->columns);
    for (size_t i = 0; i < n_samples; i++) {
        size_t index = (2 * i + 1) * n_rows / (2 * n_samples);
        hash = hash_row(hash, b, index, row);
        binding_release(b, network->checkpoint, index / w->rows, 0, w->rows);
    }
    return hash;
}

/* State files of format 1 record only the sample. It is a sum of hashes, so it does not depend on
 * the order in which weights are bound, and it uses no enum's value. */
static gander_status sample_weights(Network *network, uint64_t *out, gander_error *err)
{
    size_t widest = 0;
    for (const Binding *b = network->bindings; b; b = b->next)
        widest = max_size(widest, b->weight.columns);
    float *row = mem_alloc(widest, sizeof *row);
    if (!row)
        return FAIL_MEMORY(err);
    *out = network->settings_hash;
    for (Binding *b = network->bindings; b; b = b->next) {
        b->sample = b->identifies ? hash_weight(network, b, row) : 0;
        *out += b->sample;
    }
    free(row);
    return GANDER_OK;
}

/* The memo keeps fingerprints in the user's cache folder, so that a model is read whole only once.
 * It is a hash table with a file for each bucket, so it never grows beyond those. It never fails:
 * what it cannot keep is only computed again. A key of 0 is never kept. */
enum {
    BUCKETS = 1024,
    SMALLEST_MODEL = 4 << 20, /* In bytes. A smaller one is hashed faster than a file is written. */
};

typedef struct MemoEntry {
    uint64_t key, fingerprint;
    uint64_t check; /* A hash of those two. */
} MemoEntry;

static uint64_t memo_key(const Checkpoint *checkpoint, uint64_t sample)
{
    uint64_t key = sample, bytes = 0;
    for (size_t i = 0; i < checkpoint->n_files; i++) {
        const Mapping *file = &checkpoint->files[i];
        bool is_whole_file = file->watch && file->size == file->stamp.size;
        if (!is_whole_file || !stamp_is_settled(file->stamp))
            return 0;
        key = XXH3_64bits_withSeed(&file->stamp, sizeof file->stamp, key);
        bytes += file->size;
    }
    return bytes < SMALLEST_MODEL ? 0 : key;
}

/* Returns NULL for a key of 0, or if the user has no cache folder. */
static char *bucket_path(uint64_t key)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool has_cache = cache && *cache == '/';
    if (!key || (!has_cache && !(home && *home)))
        return NULL;
    return mem_printf("%s%s/gander/fingerprints/%u", has_cache ? cache : home,
                      has_cache ? "" : "/.cache", (unsigned)(key % BUCKETS));
}

static uint64_t check_of(const MemoEntry *entry)
{
    return XXH3_64bits(entry, offsetof(MemoEntry, check));
}

static bool memo_recall(uint64_t key, uint64_t *fingerprint)
{
    char *path = bucket_path(key);
    FILE *stream = path ? fopen(path, "rbe") : NULL;
    free(path);
    if (!stream)
        return false;
    MemoEntry entry;
    bool is_found = fread(&entry, sizeof entry, 1, stream) == 1 && entry.key == key &&
                    entry.check == check_of(&entry);
    fclose(stream);
    if (is_found)
        *fingerprint = entry.fingerprint;
    return is_found;
}

static void memo_keep(uint64_t key, uint64_t fingerprint)
{
    char *path = bucket_path(key);
    MemoEntry entry = {key, fingerprint};
    entry.check = check_of(&entry);
    if (path && path_make_folders(path, 0700, NULL) == GANDER_OK)
        gander_file_save(path, &entry, sizeof entry, NULL);
    free(path);
}

struct Fingerprint {
    uint64_t memo_key;
    _Atomic uint64_t converted; /* The sum over the rows that fingerprint_add_rows() was given. */
    Mutex lock;                 /* It guards the next two, once the model is loaded. */
    bool is_known;
    uint64_t value;
};

/* Decoders differ in the sign of zero, and threads in whether they flush subnormal numbers. */
static void flush_to_zero(float *values, size_t count)
{
    enum { EXPONENT = 0x7f800000 };
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = float_to_bits(values[i]);
        values[i] = float_from_bits(bits & EXPONENT ? bits : 0);
    }
}

/* A sum does not depend on the order of the rows, so each is hashed where that is cheapest: as it
 * is converted, or much later from where the model has it. */
static uint64_t sum_of_rows(const Binding *b, size_t entry, size_t first_row, size_t n_rows,
                            float *values)
{
    const Weight *w = &b->weight;
    uint64_t sum = 0;
    for (size_t row = first_row; row < first_row + n_rows; row++, values += w->columns) {
        flush_to_zero(values, w->columns);
        uint64_t place = nth_random(b->sample, entry * w->rows + row);
        sum += scramble(place ^ XXH3_64bits(values, w->columns * sizeof *values));
    }
    return sum;
}

/* Whether the model holds the file's own values of a weight, so that they can be hashed later. */
static bool can_read_back(const Binding *b)
{
    return b->identifies && b->role != ROLE_TABLE &&
           (b->is_verbatim || (!b->weight.is_vector && b->weight.type == TYPE_F32));
}

void fingerprint_add_rows(Fingerprint *f, const Binding *b, size_t entry, size_t first_row,
                          size_t n_rows, float *values)
{
    if (!f->is_known && b->identifies && !can_read_back(b))
        atomic_fetch_add(&f->converted, sum_of_rows(b, entry, first_row, n_rows, values));
}

/* Converters take an exponential of some vectors, which each library rounds in its own way. Those
 * count only in the sample, at a lower precision. */
static gander_status add_vector(Fingerprint *f, const Binding *b, gander_error *err)
{
    const Weight *w = &b->weight;
    if (b->form.spec->flags & WEIGHT_LOGARITHM)
        return GANDER_OK;
    float *values = mem_alloc(w->rows, w->columns * sizeof *values);
    if (!values)
        return FAIL_MEMORY(err);
    binding_read(b, 0, 0, w->rows, values);
    fingerprint_add_rows(f, b, 0, 0, w->rows, values);
    free(values);
    return GANDER_OK;
}

gander_status fingerprint_begin(gander_model *model, gander_error *err)
{
    Network *network = &model->network;
    Fingerprint *f = model->fingerprint = mem_alloc(1, sizeof *f);
    if (!f)
        return FAIL_MEMORY(err);
    f->lock = (Mutex)MUTEX_INITIALIZER;
    f->is_known = network->invented; /* Random weights have none. */
    if (f->is_known)
        return GANDER_OK;
    TRY(sample_weights(network, &model->info.fingerprint, err));
    f->memo_key = memo_key(network->checkpoint, model->info.fingerprint);
    f->is_known = memo_recall(f->memo_key, &f->value);
    for (const Binding *b = network->bindings; b; b = b->next)
        if (b->weight.is_vector && !b->computed && b->identifies)
            TRY(add_vector(f, b, err));
    return GANDER_OK;
}

void fingerprint_free(Fingerprint *f)
{
    free(f);
}

/* One thread's part in reading the matrices back. */
typedef struct Reader {
    float *rows;
    uint64_t sum;
    gander_error error;
} Reader;

typedef struct ReadBack {
    const Device *device;
    const Binding *binding;
    Reader *readers;
} ReadBack;

static void read_group(void *context, size_t task, size_t thread)
{
    const ReadBack *r = context;
    Reader *reader = &r->readers[thread];
    size_t entry_groups = divide_up(r->binding->weight.rows, WEIGHT_ROW_GROUP);
    size_t entry = task / entry_groups, first = task % entry_groups * WEIGHT_ROW_GROUP;
    Weight w = weight_entry(&r->binding->weight, entry);
    size_t n_rows = min_size(WEIGHT_ROW_GROUP, w.rows - first);
    if (!reader->error.status &&
        !r->device->backend->read_rows(r->device, &w, first, n_rows, reader->rows, &reader->error))
        reader->sum += sum_of_rows(r->binding, entry, first, n_rows, reader->rows);
}

static gander_status read_matrices(const gander_model *model, Arena *arena, uint64_t *sum,
                                   gander_error *err)
{
    size_t threads = model->device.threads, widest = 0;
    for (const Binding *b = model->network.bindings; b; b = b->next)
        widest = max_size(widest, can_read_back(b) ? b->weight.columns : 0);
    ReadBack r = {&model->device, .readers = arena_alloc(arena, threads, sizeof *r.readers)};
    for (size_t i = 0; i < threads; i++)
        if (!r.readers ||
            !(r.readers[i].rows = arena_alloc(arena, WEIGHT_ROW_GROUP * widest, sizeof(float))))
            return FAIL_MEMORY(err);
    Pool *pool;
    TRY(pool_create(threads, &pool, err));
    for (r.binding = model->network.bindings; r.binding; r.binding = r.binding->next) {
        const Weight *w = &r.binding->weight;
        if (can_read_back(r.binding))
            pool_run(pool, w->count * divide_up(w->rows, WEIGHT_ROW_GROUP), read_group, &r);
    }
    pool_free(pool);
    for (const Reader *reader = r.readers; reader < r.readers + threads; reader++) {
        if (reader->error.status)
            return FAIL(err, reader->error.status, "%s", reader->error.message);
        *sum += reader->sum;
    }
    return gander_model_check_files(model, err);
}

static gander_status complete(const gander_model *model, Fingerprint *f, gander_error *err)
{
    Arena arena = {0};
    uint64_t sum = model->info.fingerprint + atomic_load(&f->converted);
    gander_status status = read_matrices(model, &arena, &sum, err);
    arena_free(&arena);
    TRY(status);
    f->value = sum;
    f->is_known = true;
    memo_keep(f->memo_key, f->value);
    return GANDER_OK;
}

void fingerprint_end_load(const gander_model *model)
{
    enum { NEARLY_ALL = 50 };
    uint64_t left = 0, hashed = model->info.parameters, fingerprint;
    for (const Binding *b = model->network.bindings; b; b = b->next) {
        left += can_read_back(b) ? b->weight.count * b->weight.rows * b->weight.columns : 0;
        hashed -= b->table_rows * b->weight.columns;
    }
    if (model->fingerprint->memo_key && left < hashed / NEARLY_ALL)
        gander_model_fingerprint(model, &fingerprint, NULL);
}

gander_status gander_model_fingerprint(const gander_model *model, uint64_t *out, gander_error *err)
{
    Fingerprint *f = model->fingerprint;
    *out = 0;
    if (!f)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this model was loaded with describe_only, so its states cannot be told apart");
    mutex_lock(&f->lock);
    gander_status status = f->is_known ? GANDER_OK : complete(model, f, err);
    *out = f->value;
    mutex_unlock(&f->lock);
    return status;
}

gander_status gander_model_has_fingerprint(const gander_model *model, uint64_t stored, bool *out,
                                           gander_error *err)
{
    *out = model->fingerprint && stored == model->info.fingerprint;
    if (*out)
        return GANDER_OK;
    uint64_t own;
    TRY(gander_model_fingerprint(model, &own, err));
    *out = stored == own;
    return GANDER_OK;
}
