/* Remembering fingerprints from one process to the next, so that a model is read whole only once.
 * The folder is a hash table with a file for each slot, so it never grows beyond those. */
#include "runtime/fingerprint.h"

#include "format/catalog.h"

#include <string.h>
#include <time.h>
#include <xxhash.h>

enum {
    SLOTS = 1024,
    SMALLEST_MODEL = 4 << 20, /* In bytes. A smaller one is hashed faster than a file is written. */
};

typedef struct Slot {
    uint64_t key, fingerprint;
    uint64_t check; /* A hash of those two. */
} Slot;

/* A file system's clock moves in ticks, so a file that changes twice within one keeps its stamp.
 * Where a time has no fraction, a tick may be two seconds. */
static bool is_settled(const FileStamp *stamp)
{
    const int64_t second = 1000000000;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    int64_t margin = stamp->changed % second ? second / 100 : 2 * second;
    return stamp->changed < now.tv_sec * second + now.tv_nsec - margin;
}

uint64_t memo_key(const Checkpoint *checkpoint, uint64_t sample)
{
    uint64_t key = sample, bytes = 0;
    for (size_t i = 0; i < checkpoint->n_files; i++) {
        const Mapping *file = &checkpoint->files[i];
        bool is_whole_file = file->watch && file->size == file->stamp.size;
        if (!is_whole_file || !is_settled(&file->stamp))
            return 0;
        key = XXH3_64bits_withSeed(&file->stamp, sizeof file->stamp, key);
        bytes += file->size;
    }
    return bytes < SMALLEST_MODEL ? 0 : key;
}

/* NULL if there is no such place. */
static char *slot_path(uint64_t key)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool has_cache = cache && *cache == '/';
    if (!key || (!has_cache && !(home && *home)))
        return NULL;
    return mem_printf("%s%s/gander/fingerprints/%u", has_cache ? cache : home,
                      has_cache ? "" : "/.cache", (unsigned)(key % SLOTS));
}

static uint64_t check_of(const Slot *slot)
{
    return XXH3_64bits(slot, offsetof(Slot, check));
}

bool memo_recall(uint64_t key, uint64_t *fingerprint)
{
    char *path = slot_path(key);
    FILE *stream = path ? fopen(path, "rbe") : NULL;
    free(path);
    if (!stream)
        return false;
    Slot slot;
    bool is_found = fread(&slot, sizeof slot, 1, stream) == 1 && slot.key == key &&
                    slot.check == check_of(&slot);
    fclose(stream);
    if (is_found)
        *fingerprint = slot.fingerprint;
    return is_found;
}

void memo_keep(uint64_t key, uint64_t fingerprint)
{
    char *path = slot_path(key);
    Slot slot = {key, fingerprint};
    slot.check = check_of(&slot);
    if (path && path_make_folders(path, 0700, NULL) == GANDER_OK)
        gander_file_save(path, &slot, sizeof slot, NULL);
    free(path);
}
