/* Removing a model from the Hugging Face cache. It first marks what is to go, among the entries
 * that a walk finds without following links, and then deletes only those. */
#include "hub/ollama.h"
#include "hub/settings.h"
#include "hub/snapshot.h"

#include <errno.h>

typedef struct Entry {
    const char *path;
    const char *within; /* The end of the path, after the folder that the walk began in. */
    FileInfo own;       /* Of the entry itself, which may be a link. */
    FileInfo target;    /* Of what it leads to. */
    bool is_marked;
} Entry;

/* Each folder comes after all that it holds. */
typedef struct Tree {
    Entry *entries;
    size_t count, capacity;
} Tree;

/* NOLINTBEGIN(bugprone-macro-parentheses): `e` is declared. */
#define FOR_ENTRIES(e, tree) \
    for (Entry *e = (tree)->entries; e != END_OF((tree)->entries, (tree)->count); e++)
/* NOLINTEND(bugprone-macro-parentheses) */

typedef struct Removal {
    HubName name;
    Cache cache;
    Path root;
    Tree repository, shared;
    Listing kept; /* The snapshots' files, as readers find them through any links. */
    uint64_t freed;
    Arena arena;
} Removal;

/* NOLINTNEXTLINE(misc-no-recursion): the longest path bounds the depth. */
static gander_status walk(Tree *tree, Arena *arena, const char *folder, size_t skipped,
                          gander_error *err)
{
    const FolderEntry *found;
    TRY(folder_list(folder, arena, &found, err));
    for (; found->name; found++) {
        Entry entry = {found->path, found->path + skipped, link_info(found->path), found->info};
        if (entry.own.kind == FILE_FOLDER)
            TRY(walk(tree, arena, entry.path, skipped, err));
        if (!RESERVE(tree->entries, tree->capacity, tree->count + 1))
            return FAIL_MEMORY(err);
        tree->entries[tree->count++] = entry;
    }
    return GANDER_OK;
}

static bool is_blob(const Entry *e)
{
    return e->own.kind != FILE_FOLDER && pattern_matches("blobs/*", e->within);
}

static bool leads_to(const Entry *e, FileInfo file)
{
    return e->target.kind == FILE_REGULAR && is_same_file(e->target.stamp, file.stamp);
}

/* ---- Marking ---- */

/* Returns whether the repository has anything at that path. */
static bool mark(Removal *r, const char *within)
{
    bool has_any = false;
    FOR_ENTRIES (e, &r->repository) {
        if (is_part_of(e->within, within))
            has_any = e->is_marked = true;
    }
    return has_any;
}

/* Gives the file that the name's tag would load from a commit, or an empty path if there is none.
 */
static gander_status find_tagged(const Removal *r, const char *commit, Path out, gander_error *err)
{
    Cache cache = r->cache;
    cache.revision = commit;
    Snapshot snapshot = {&cache};
    gander_status status = snapshot_list_cached(&snapshot, err);
    if (status == GANDER_OK)
        status = choose_files(&snapshot, &r->name, false, out, err);
    listing_free(&snapshot.listing);
    if (status != GANDER_OK)
        *out = '\0';
    return status == GANDER_ERROR_NOT_FOUND ? GANDER_OK : status;
}

/* No list shows a vision tower, so it goes with the last of the models that it suits. */
static void mark_unused_towers(Removal *r)
{
    FOR_ENTRIES (tower, &r->repository) {
        if (!pattern_matches("snapshots/*", tower->within) || !is_companion(tower->within))
            continue;
        bool was_used = false, is_used = false;
        FOR_ENTRIES (model, &r->repository) {
            bool suits = tower_path_affinity(model->within, tower->within);
            was_used |= suits;
            is_used |= suits && !model->is_marked;
        }
        tower->is_marked |= was_used && !is_used && tower->own.kind != FILE_FOLDER;
    }
}

/* Marks the named file or folder in the snapshot of `only_commit`, or with NULL in every one. */
static gander_status mark_file(Removal *r, const char *only_commit, gander_error *err)
{
    FOR_ENTRIES (e, &r->repository) {
        const char *commit = path_file_name(e->within);
        if (e->within + strlen("snapshots/") != commit ||
            !pattern_matches("snapshots/*", e->within) || !is_hash(commit, SHA1_DIGITS) ||
            (only_commit && strcmp(commit, only_commit) != 0))
            continue;
        Path tagged, within;
        if (r->name.tag)
            TRY(find_tagged(r, commit, tagged, err));
        const char *file = r->name.tag ? tagged : r->name.file;
        TRY(path_format(within, err, "%s/%s", e->within, file));
        if (*file)
            mark(r, within);
    }
    mark_unused_towers(r);
    return GANDER_OK;
}

static bool is_ref_to(const Removal *r, const Entry *e, const char *commit)
{
    Cache cache = r->cache;
    Commit target;
    if (e->own.kind != FILE_REGULAR || !pattern_matches("refs/*", e->within))
        return false;
    cache.revision = e->within + strlen("refs/");
    return cache_read_ref(&cache, target, NULL) == GANDER_OK && strcmp(target, commit) == 0;
}

/* A branch or tag goes alone if another one still leads to its commit. */
static gander_status mark_revision(Removal *r, const char *commit, gander_error *err)
{
    static const char *const places[][2] = {
        {"snapshots/", ""}, {"trees/", ".json"}, {".no_exist/", ""}};
    bool names_commit = strcmp(r->name.revision, commit) == 0, is_shared = false;
    FOR_ENTRIES (e, &r->repository) {
        if (!is_ref_to(r, e, commit))
            continue;
        e->is_marked = names_commit || strcmp(e->within + strlen("refs/"), r->name.revision) == 0;
        is_shared |= !e->is_marked;
    }
    for (size_t i = 0; !is_shared && i < COUNT_OF(places); i++) {
        Path within;
        TRY(path_format(within, err, "%s%s%s", places[i][0], commit, places[i][1]));
        mark(r, within);
    }
    return GANDER_OK;
}

/* Marks each blob that a marked entry leads to, unless another file of a snapshot does too. */
static gander_status mark_unused_blobs(Removal *r, gander_error *err)
{
    Path snapshots;
    TRY(path_format(snapshots, err, "%s/snapshots", r->cache.folder));
    TRY(listing_scan(&r->kept, snapshots, err));
    FOR_ENTRIES (e, &r->repository) {
        if (!e->is_marked || !pattern_matches("snapshots/*", e->within))
            continue;
        RepoFile *file = listing_find(&r->kept, e->within + strlen("snapshots/"));
        if (file)
            file->wanted = true; /* For removal. */
        FOR_ENTRIES (blob, &r->repository)
            blob->is_marked |= is_blob(blob) && leads_to(blob, e->target);
    }
    for (size_t i = 0; i < r->kept.count; i++) {
        Path path;
        TRY(path_format(path, err, "%s/%s", snapshots, r->kept.files[i].path));
        FileInfo file = r->kept.files[i].wanted ? (FileInfo){FILE_MISSING} : file_info(path);
        FOR_ENTRIES (blob, &r->repository)
            blob->is_marked &= !is_blob(blob) || !leads_to(blob, file);
    }
    return GANDER_OK;
}

static bool names_whole_repository(const HubName *name)
{
    return !name->has_revision && !name->tag && !name->file;
}

static gander_status mark_named(Removal *r, gander_error *err)
{
    Commit commit;
    if (names_whole_repository(&r->name)) {
        mark(r, "");
        return GANDER_OK;
    }
    if (r->name.has_revision)
        TRY(cache_read_ref(&r->cache, commit, err));
    TRY(r->name.tag || r->name.file ? mark_file(r, r->name.has_revision ? commit : NULL, err)
                                    : mark_revision(r, commit, err));
    FOR_ENTRIES (e, &r->repository) {
        if (e->is_marked)
            return mark_unused_blobs(r, err);
    }
    return FAIL(err, GANDER_ERROR_NOT_FOUND, "it is not in the cache");
}

/* ---- Deleting ---- */

/* Whoever downloads a blob holds its lock. The lock files stay, as another program may have one
 * open, and would not exclude one that made it anew. */
static gander_status check_not_downloading(Removal *r, gander_error *err)
{
    const FolderEntry *lock;
    if (!path_is_folder(r->cache.locks))
        return GANDER_OK;
    TRY(folder_list(r->cache.locks, &r->arena, &lock, err));
    for (; lock->name; lock++) {
        bool matters = names_whole_repository(&r->name);
        FOR_ENTRIES (e, &r->repository) {
            const char *blob = path_file_name(e->within);
            matters |= e->is_marked && is_blob(e) && strncmp(lock->name, blob, strlen(blob)) == 0;
        }
        if (!matters || link_info(lock->path).kind != FILE_REGULAR)
            continue;
        FILE *stream = stream_open_or_create(lock->path, 0664);
        if (!stream)
            return FAIL_ERRNO(err, "open", lock->path);
        bool is_free = stream_try_lock(stream);
        fclose(stream);
        if (!is_free)
            return FAIL(err, GANDER_ERROR_BUSY,
                        "another program is downloading it; try again when that has ended");
    }
    return GANDER_OK;
}

static gander_status delete_entry(Removal *r, const Entry *e, gander_error *err)
{
    if (remove(e->path) != 0)
        return errno == ENOENT ? GANDER_OK : FAIL_ERRNO(err, "remove", e->path);
    r->freed += e->own.kind == FILE_REGULAR ? e->own.stamp.size : 0;
    return GANDER_OK;
}

/* Blobs go last, so that an interruption leaves no link to nothing. */
static gander_status delete_marked(Removal *r, gander_error *err)
{
    for (int takes_blobs = 0; takes_blobs <= 1; takes_blobs++)
        FOR_ENTRIES (e, &r->repository) {
            if (e->is_marked && is_part_of(e->within, "blobs") == takes_blobs)
                TRY(delete_entry(r, e, err));
        }
    if (names_whole_repository(&r->name) && remove(r->cache.folder) != 0)
        return FAIL_ERRNO(err, "remove", r->cache.folder);
    return GANDER_OK;
}

/* huggingface_hub may keep a file once for all repositories, as blobs/XX/HASH in the cache's root.
 * Their blobs are then links to it, and HASH.refs lists those. Without that list, the file stays.
 */
static bool is_referenced(const Removal *r, const Entry *payload, const char *refs)
{
    Mapping file;
    if (file_map(refs, &file, NULL) != GANDER_OK)
        return true;
    bool is_used = false;
    for (Text rest = {(const char *)file.data, file.size}; rest.length && !is_used;) {
        Text line = text_take_line(&rest);
        Path link;
        if (path_format(link, NULL, "%s/%.*s", r->root, SPAN(line)) != GANDER_OK)
            continue;
        FileInfo target = file_info(link);
        is_used = target.kind == FILE_MISSING ? errno != ENOENT : leads_to(payload, target);
    }
    file_unmap(&file);
    return is_used;
}

static gander_status release_payload(Removal *r, const Entry *payload, gander_error *err)
{
    Path refs, lock_path;
    TRY(path_format(refs, err, "%s.refs", payload->path));
    TRY(path_format(lock_path, err, "%s.lock", payload->path));
    FILE *lock = stream_open_or_create(lock_path, 0666);
    if (!lock)
        return FAIL_ERRNO(err, "open", lock_path);
    gander_status status = GANDER_OK;
    if (stream_try_lock(lock) && !is_referenced(r, payload, refs)) {
        status = delete_entry(r, payload, err);
        if (status == GANDER_OK)
            status = delete_entry(r, &(Entry){refs}, err);
    }
    fclose(lock);
    return status;
}

static gander_status release_shared_blobs(Removal *r, gander_error *err)
{
    Path store, marker;
    TRY(path_format(store, err, "%s/blobs", r->root));
    TRY(path_format(marker, err, "%s/.huggingface-shared-blobs", store));
    if (link_info(store).kind != FILE_FOLDER || !path_exists(marker))
        return GANDER_OK;
    TRY(walk(&r->shared, &r->arena, store, strlen(store) + 1, err));
    FOR_ENTRIES (payload, &r->shared) {
        FOR_ENTRIES (e, &r->repository)
            payload->is_marked |= e->is_marked && is_blob(e) && leads_to(e, payload->own);
        if (payload->is_marked && is_hash(path_file_name(payload->path), SHA256_DIGITS))
            TRY(release_payload(r, payload, err));
    }
    return GANDER_OK;
}

static gander_status remove_from_cache(Removal *r, const char *name, gander_error *err)
{
    Path endpoint;
    TRY(settings_endpoint(endpoint, err));
    if (hub_name_parse(name, endpoint, &r->name, NULL) != GANDER_OK)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "it is not in the cache");
    if (r->name.has_tag && !r->name.tag) /* Taken as no tag, it would remove every model. */
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "\"latest\" names no one model");
    TRY(settings_cache_root(r->root, err));
    TRY(cache_locate(&r->cache, &r->name, err));
    const char *folder = r->cache.folder;
    FileKind kind = link_info(folder).kind;
    if (kind == FILE_MISSING)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "it is not in the cache");
    if (kind != FILE_FOLDER)
        return FAIL(err, GANDER_ERROR_IO,
                    "%s is a link, which gander does not follow to delete; remove it by hand",
                    folder);
    TRY(walk(&r->repository, &r->arena, folder, strlen(folder) + 1, err));
    TRY(mark_named(r, err));
    TRY(check_not_downloading(r, err));
    TRY(delete_marked(r, err));
    return release_shared_blobs(r, err);
}

static bool is_in_ollama(const char *name)
{
    OllamaName parsed;
    OllamaEntry entry;
    return ollama_name_parse(name, &parsed) && ollama_find(&parsed, &entry, NULL) == GANDER_OK &&
           *entry.manifest;
}

static gander_status remove_named(Removal *r, const char *name, gander_error *err)
{
    if (path_exists(name))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this is a path, and only models in the cache are removed; give a name from "
                    "`gander list`");
    /* Only Ollama's models are listed with a tag, so such a name must not take the hub's copy. */
    bool is_ollamas = is_in_ollama(name);
    gander_status status =
        is_ollamas && strchr(name, ':') ? GANDER_ERROR_NOT_FOUND : remove_from_cache(r, name, err);
    if (status != GANDER_ERROR_NOT_FOUND)
        return status;
    if (is_ollamas)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "it is in Ollama's store, which gander only reads; use `ollama rm`");
    return FAIL(err, status, "the cache has no one model of this name; see `gander list`");
}

gander_status gander_remove_model(const char *name, uint64_t *freed, gander_error *err)
{
    if (freed)
        *freed = 0;
    if (!name || !*name)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no model is named; give one from `gander list`");
    Removal *r = mem_alloc(1, sizeof *r);
    if (!r)
        return FAIL_MEMORY(err);
    gander_error cause;
    gander_status status = error_at(&cause, remove_named(r, name, &cause), name);
    if (freed)
        *freed = r->freed;
    free(r->repository.entries);
    free(r->shared.entries);
    listing_free(&r->kept);
    arena_free(&r->arena);
    free(r);
    return status == GANDER_OK ? status : FAIL(err, status, "%s", cause.message);
}
