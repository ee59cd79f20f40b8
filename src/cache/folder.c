#include "cache/folder.h"

#include "base/file.h"
#include "base/thread.h"

/* Fewer new rows than this stay in the snapshot's own file, which spares the disk a second one. */
enum { FEWEST_SEGMENT_ROWS = 16 };

struct Folder {
    const gander_model *model;
    Path path;
    Thread writer, reader;
    bool has_writer, has_reader;
    atomic_size_t n_unwritten;
    atomic_bool is_cancelled; /* The file that is being written is not wanted any more. */

    Mutex lock; /* It guards the rest, and is never held while the disk is used. */
    Condition changed;
    Catalog catalog;
    CacheFile *queue; /* Newest first. */
    CacheFile *writing, *reading;
    bool has_read;
    gander_state *read_state;
    uint64_t n_failures;
    gander_error failure;
    bool is_closing;
};

/* ---- Writing ----
 *
 * The functions here and under Reading are called with the lock, and let go of it for the disk. */

static void empty_trash(Folder *folder)
{
    Catalog *catalog = &folder->catalog;
    while (catalog->n_trash) {
        Path path = file_path(&folder->path, catalog->trash[--catalog->n_trash]);
        mutex_unlock(&folder->lock);
        remove(path.text);
        mutex_lock(&folder->lock);
    }
}

static gander_status save(Folder *folder, const gander_state *state, FileName name,
                          size_t first_row, gander_error *err)
{
    empty_trash(folder);
    Path path = file_path(&folder->path, name);
    StatePart part = {first_row, name.is_segment, &folder->is_cancelled};
    mutex_unlock(&folder->lock);
    gander_status status = state_save_part(state, part, path.text, err);
    mutex_lock(&folder->lock);
    return status;
}

/* Writes the rows that no segment has yet, and then the snapshot, so that a crash leaves no
 * snapshot without its rows. Room is made only now, so no file is deleted for one that is never
 * written. */
static gander_status write_file(Folder *folder, CacheFile *file, gander_error *err)
{
    Catalog *catalog = &folder->catalog;
    const gander_state *state = file->state;
    Sequence sequence = {file->name.salt, state_keys(state), state->dropped, state_kept(state)};
    size_t n_rows = state_segment_rows(state);
    Chain chain = catalog_follow(catalog, &sequence, n_rows);
    if (n_rows < FEWEST_SEGMENT_ROWS)
        chain = (Chain){0}; /* So few rows are not worth keeping a long segment for. */
    bool grows = chain.can_grow && n_rows - chain.n_rows >= FEWEST_SEGMENT_ROWS;
    file->segment = segment_hold(chain.last);
    file->first_row = grows ? n_rows : chain.n_rows;
    uint64_t own_bytes = state_part_bytes(state, (StatePart){file->first_row});
    uint64_t new_bytes = grows ? state_part_bytes(state, (StatePart){chain.n_rows, true}) : 0;
    if (chain.bytes + new_bytes + own_bytes > catalog->room ||
        !catalog_make_room(catalog, new_bytes + own_bytes, file->used))
        return FAIL_CANCELLED(err);
    catalog->bytes += file->bytes = own_bytes;
    if (grows) {
        Segment *segment = catalog_add_segment(catalog, &sequence, chain.n_rows, n_rows, new_bytes);
        if (!segment)
            return FAIL_MEMORY(err);
        segment->parent = file->segment; /* It takes over the file's hold. */
        file->segment = segment_hold(segment);
        TRY(save(folder, state, segment->name, segment->first, err));
    }
    return save(folder, state, file->name, file->first_row, err);
}

static void write_newest(Folder *folder)
{
    CacheFile *file = folder->writing = folder->queue;
    folder->queue = file->next;
    folder->is_cancelled = false;
    gander_error err;
    gander_status status = write_file(folder, file, &err);
    gander_state *abandoned = folder->is_cancelled ? file->state : NULL;
    file->state = NULL;
    folder->writing = NULL;
    if (status == GANDER_OK)
        catalog_store(&folder->catalog, file);
    else /* A file of this name on the disk is older and may be good, so it stays. */
        catalog_retire(&folder->catalog, file, false);
    if (status != GANDER_OK && status != GANDER_ERROR_CANCELLED) {
        folder->n_failures++;
        folder->failure = err;
    }
    folder->n_unwritten--;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
    gander_state_free(abandoned);
    mutex_lock(&folder->lock);
}

static void *write_files(void *context)
{
    Folder *folder = context;
    mutex_lock(&folder->lock);
    for (;;) {
        empty_trash(folder);
        if (folder->queue)
            write_newest(folder);
        else if (folder->is_closing)
            break;
        else
            condition_wait(&folder->changed, &folder->lock);
    }
    mutex_unlock(&folder->lock);
    return NULL;
}

CacheFile *folder_write(Folder *folder, Salt salt, gander_state *state, uint64_t used,
                        uint64_t saving)
{
    CacheFile *file = mem_alloc(1, sizeof *file);
    if (!file)
        return NULL;
    FileName name = {salt, hash_tokens(EMPTY_HASH, state_keys(state), state->position)};
    mutex_lock(&folder->lock);
    *file =
        (CacheFile){name, .used = used, .saving = saving, .state = state, .next = folder->queue};
    folder->queue = file;
    folder->n_unwritten++;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
    return file;
}

bool folder_cancel_write(Folder *folder, CacheFile *file)
{
    mutex_lock(&folder->lock);
    bool is_being_written = file == folder->writing;
    if (is_being_written) {
        folder->is_cancelled = true;
    } else if (file->status == FILE_UNWRITTEN) {
        CacheFile **link = &folder->queue;
        while (*link != file)
            link = &(*link)->next;
        *link = file->next;
        folder->n_unwritten--;
        catalog_retire(&folder->catalog, file, false);
    }
    mutex_unlock(&folder->lock);
    return is_being_written;
}

/* ---- Reading ---- */

/* Other failures, such as a lack of descriptors, may pass. */
static bool is_lasting(gander_status status)
{
    return status != GANDER_OK && status != GANDER_ERROR_IO && status != GANDER_ERROR_MEMORY;
}

static gander_status load(Folder *folder, gander_state *state, FileName name, size_t first_row,
                          size_t end_row)
{
    Path path = file_path(&folder->path, name);
    mutex_unlock(&folder->lock);
    Mapping bytes;
    gander_status status = file_map(path.text, &bytes, NULL);
    if (status == GANDER_OK)
        status = name.is_segment ? state_load_segment(state, bytes, first_row, end_row, NULL)
                                 : state_load_part(state, bytes, first_row, NULL);
    mutex_lock(&folder->lock);
    return status;
}

/* The chain is held meanwhile, since the writer may evict the file. */
static gander_status read_file(Folder *folder, CacheFile *file, gander_state *state)
{
    Catalog *catalog = &folder->catalog;
    if (file->status != FILE_STORED)
        return GANDER_ERROR_NOT_FOUND;
    Segment *last = segment_hold(file->segment), *segment = segment_hold(last);
    gander_status status = load(folder, state, file->name, file->first_row, 0);
    if (is_lasting(status)) /* One that is sound but of no use is another process's, and stays. */
        catalog_retire(catalog, file, status == GANDER_ERROR_FORMAT);
    for (size_t end = file->first_row; status == GANDER_OK && segment;) {
        status = load(folder, state, segment->name, segment->first, end);
        if (is_lasting(status))
            catalog_condemn(catalog, segment);
        end = segment->first;
        Segment *parent = segment_hold(segment->parent);
        catalog_release(catalog, segment);
        segment = parent;
    }
    catalog_release(catalog, segment);
    catalog_release(catalog, last);
    return status;
}

static void read_wanted(Folder *folder)
{
    gander_state *state;
    mutex_unlock(&folder->lock);
    gander_status status = gander_state_create(folder->model, &state, NULL);
    mutex_lock(&folder->lock);
    if (status == GANDER_OK && read_file(folder, folder->reading, state) != GANDER_OK) {
        mutex_unlock(&folder->lock);
        gander_state_free(state);
        state = NULL;
        mutex_lock(&folder->lock);
    }
    folder->read_state = state;
    folder->has_read = true;
    condition_broadcast(&folder->changed);
}

static void *read_files(void *context)
{
    Folder *folder = context;
    mutex_lock(&folder->lock);
    while (!folder->is_closing) {
        if (folder->reading && !folder->has_read)
            read_wanted(folder);
        else
            condition_wait(&folder->changed, &folder->lock);
    }
    mutex_unlock(&folder->lock);
    return NULL;
}

void folder_read(Folder *folder, CacheFile *file)
{
    mutex_lock(&folder->lock);
    folder->reading = file;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
}

/* ---- What the cache's thread learns ---- */

FolderNews folder_collect(Folder *folder)
{
    FolderNews news = {0};
    mutex_lock(&folder->lock);
    if (folder->has_read) {
        news = (FolderNews){.read = folder->reading, .state = folder->read_state};
        folder->reading = NULL;
        folder->read_state = NULL;
        folder->has_read = false;
    }
    if (!folder->reading) { /* The reader's file may be in the list. */
        news.gone = folder->catalog.gone;
        folder->catalog.gone = NULL;
    }
    mutex_unlock(&folder->lock);
    return news;
}

void folder_disown(Folder *folder, CacheFile *file)
{
    mutex_lock(&folder->lock);
    catalog_retire(&folder->catalog, file, false);
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
}

void folder_wait(Folder *folder, double deadline)
{
    mutex_lock(&folder->lock);
    if (!folder->has_read)
        condition_wait_until(&folder->changed, &folder->lock, deadline);
    mutex_unlock(&folder->lock);
}

bool folder_has_unwritten(const Folder *folder)
{
    return folder->n_unwritten > 0;
}

void folder_describe(Folder *folder, gander_scheduler_stats *stats)
{
    mutex_lock(&folder->lock);
    stats->unwritten_files = folder->n_unwritten;
    stats->files = folder->catalog.n_stored + stats->unwritten_files;
    stats->folder_used = folder->catalog.bytes;
    stats->failed_writes = folder->n_failures;
    stats->write_error = folder->failure;
    mutex_unlock(&folder->lock);
}

/* ---- Opening and closing ---- */

typedef struct Scan {
    Folder *folder;
    const FolderOptions *options;
    bool has_skipped_segment;
} Scan;

static gander_status add_segment(Scan *scan, FileName name, const Sequence *sequence,
                                 const StateSummary *s, gander_error *err)
{
    if (segment_name(sequence, s->first_row).tokens != name.tokens)
        return GANDER_ERROR_FORMAT;
    return catalog_add_segment(&scan->folder->catalog, sequence, s->first_row,
                               s->position - s->dropped, s->file_bytes)
               ? GANDER_OK
               : FAIL_MEMORY(err);
}

static gander_status add_snapshot(Scan *scan, FileName name, const Sequence *sequence,
                                  const StateSummary *s, gander_error *err)
{
    Catalog *catalog = &scan->folder->catalog;
    Chain chain = catalog_follow(catalog, sequence, s->first_row);
    if (chain.n_rows < s->first_row)
        return scan->has_skipped_segment ? GANDER_ERROR_IO : GANDER_ERROR_FORMAT;
    CacheFile *file = mem_alloc(1, sizeof *file);
    if (!file)
        return FAIL_MEMORY(err);
    *file = (CacheFile){name,
                        FILE_STORED,
                        s->file_bytes,
                        s->first_row,
                        segment_hold(chain.last),
                        .next = catalog->stored};
    catalog->stored = file;
    catalog->n_stored++;
    catalog->bytes += file->bytes;
    return scan->options->found(scan->options->context, file, s, err);
}

/* A file that is sound but of no use now, as from a later release, is left alone. */
static gander_status scan_file(Scan *scan, FileName name, const char *path, gander_error *err)
{
    const gander_model *model = scan->folder->model;
    StateSummary s;
    gander_status status = state_file_summary(model, path, &s, NULL);
    Sequence sequence = {name.salt, summary_keys(&s), s.dropped,
                         state_kept(&(gander_state){model, .keep = s.keep})};
    if (status == GANDER_OK && s.is_segment != name.is_segment)
        status = GANDER_ERROR_FORMAT;
    if (status == GANDER_OK)
        status = (name.is_segment ? add_segment : add_snapshot)(scan, name, &sequence, &s, err);
    state_summary_free(&s);
    if (status == GANDER_ERROR_FORMAT)
        remove(path);
    else if (status != GANDER_OK)
        scan->has_skipped_segment |= name.is_segment;
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}

/* The segments come first, so that each snapshot finds its chain. */
static gander_status scan_files(Scan *scan, const FolderEntry *entries, gander_error *err)
{
    FileName name;
    for (const FolderEntry *entry = entries; entry->name; entry++)
        if (file_name_parse(entry->name, &name) && name.is_segment)
            TRY(scan_file(scan, name, entry->path, err));
    for (const FolderEntry *entry = entries; entry->name; entry++)
        if (file_name_parse(entry->name, &name) && !name.is_segment)
            TRY(scan_file(scan, name, entry->path, err));
    return GANDER_OK;
}

gander_status folder_open(const FolderOptions *options, const gander_model *model, Folder **out,
                          gander_error *err)
{
    Folder *folder = *out = mem_alloc(1, sizeof *folder);
    if (!folder)
        return FAIL_MEMORY(err);
    *folder = (Folder){model, .lock = MUTEX_INITIALIZER, .changed = CONDITION_INITIALIZER,
                       .catalog = {.room = options->room}};
    TRY(make_subfolder(options->path, model, options->old_files_salt, &folder->path, err));
    Arena arena = {0};
    const FolderEntry *entries;
    gander_status status = folder_list(folder->path.text, &arena, &entries, err);
    if (status == GANDER_OK)
        status = scan_files(&(Scan){folder, options}, entries, err);
    arena_free(&arena);
    return status;
}

gander_status folder_start(Folder *folder, gander_error *err)
{
    catalog_make_room(&folder->catalog, 0, 0);
    if (!(folder->has_writer = thread_start(&folder->writer, write_files, folder)) ||
        !(folder->has_reader = thread_start(&folder->reader, read_files, folder)))
        return FAIL(err, GANDER_ERROR_MEMORY, "cannot start a thread for the cache folder");
    return GANDER_OK;
}

void folder_close(Folder *folder)
{
    if (!folder)
        return;
    mutex_lock(&folder->lock);
    folder->is_closing = true;
    condition_broadcast(&folder->changed);
    mutex_unlock(&folder->lock);
    if (folder->has_reader)
        thread_join(folder->reader);
    if (folder->has_writer)
        thread_join(folder->writer);
    gander_state_free(folder->read_state);
    catalog_free(&folder->catalog);
    free(folder);
}
