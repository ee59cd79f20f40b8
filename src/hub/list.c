/* Listing the models that are on this machine, each by a name that loads it. */
#include "hub/cache.h"
#include "hub/ollama.h"
#include "hub/settings.h"

typedef struct Repository {
    gander_model_visitor visit;
    void *user;
    HubName name;
    Cache cache;
    Listing refs, files; /* The files are those of one snapshot. */
    Arena arena;
} Repository;

/* The cache is shared with other programs, so whatever is amiss in it only goes unlisted. */
static gander_status only_fatal(gander_status status)
{
    return status == GANDER_ERROR_MEMORY || status == GANDER_ERROR_CANCELLED ? status : GANDER_OK;
}

/* Gives "main" if that leads to the commit, or else another branch or tag, or else the commit. */
static const char *revision_of(Repository *r, const char *commit)
{
    const char *found = commit;
    for (size_t i = 0; i < r->refs.count; i++) {
        const char *ref = r->cache.revision = r->refs.files[i].path;
        bool can_be_typed =
            !ref[strspn(ref, LETTERS_AND_DIGITS "._-")] || pattern_matches("refs/pr/*", ref);
        Commit target;
        if (can_be_typed && cache_read_ref(&r->cache, target, NULL) == GANDER_OK &&
            strcmp(target, commit) == 0 && (found == commit || strcmp(ref, "main") == 0))
            found = ref;
    }
    return found;
}

/* `within` is the model's path in its snapshot, which is empty for the snapshot itself. */
static gander_status list_model(Repository *r, const char *revision, const char *path,
                                const char *within, gander_error *err)
{
    const RepoFile *tower = listing_find_tower(&r->files, within);
    uint64_t bytes = tower ? tower->size : 0;
    bool has_weights = false;
    for (size_t i = 0; i < r->files.count; i++) {
        const RepoFile *file = &r->files.files[i];
        if (is_part_of(file->path, within)) {
            bytes += file->size;
            has_weights |= is_weights(file);
        }
    }
    bool is_main = strcmp(revision, "main") == 0;
    Path name;
    TRY(path_format(name, err, "%s/%s%s%s%s%s", r->name.owner, r->name.model, is_main ? "" : "@",
                    is_main ? "" : revision, *within ? "/" : "", within));
    gander_stored_model stored = {name, "hub", path, bytes};
    return !has_weights || r->visit(r->user, &stored) ? GANDER_OK : FAIL_CANCELLED(err);
}

static gander_status list_snapshot(Repository *r, const FolderEntry *snapshot, gander_error *err)
{
    char *paths;
    listing_free(&r->files);
    TRY(listing_scan(&r->files, snapshot->path, err));
    TRY(gander_find_models(snapshot->path, &paths, err));
    const char *revision = revision_of(r, snapshot->name);
    gander_status status = GANDER_OK;
    for (const char *path = paths; *path && status == GANDER_OK; path += strlen(path) + 1) {
        const char *within = path + strlen(snapshot->path);
        status = list_model(r, revision, path, within + (*within == '/'), err);
    }
    free(paths);
    return status;
}

static gander_status list_repository(Repository *r, const char *folder_name, gander_error *err)
{
    const char *owner = folder_name + strlen("models--"), *end = strstr(owner, "--");
    Path text, folder;
    TRY(path_format(text, err, "hf://%.*s/%s/", (int)(end - owner), owner, end + strlen("--")));
    TRY(hub_name_parse(text, "", &r->name, err));
    TRY(cache_locate(&r->cache, &r->name, err));
    if (strcmp(path_file_name(r->cache.folder), folder_name) != 0)
        return GANDER_OK;
    TRY(path_format(folder, err, "%s/refs", r->cache.folder));
    TRY(listing_scan(&r->refs, folder, err));
    TRY(path_format(folder, err, "%s/snapshots", r->cache.folder));
    const FolderEntry *snapshot;
    TRY(folder_list(folder, &r->arena, &snapshot, err));
    for (; snapshot->name; snapshot++)
        if (is_hash(snapshot->name, SHA1_DIGITS))
            TRY(only_fatal(list_snapshot(r, snapshot, err)));
    return GANDER_OK;
}

static gander_status list_cache(Arena *arena, gander_model_visitor visit, void *user,
                                gander_error *err)
{
    Path root;
    const FolderEntry *entry;
    TRY(settings_cache_root(root, err));
    if (!path_exists(root))
        return GANDER_OK;
    TRY(folder_list(root, arena, &entry, err));
    for (; entry->name; entry++) {
        if (!pattern_matches("models--*--*", entry->name))
            continue;
        Repository r = {visit, user};
        gander_error cause;
        gander_status status = only_fatal(list_repository(&r, entry->name, &cause));
        listing_free(&r.refs);
        listing_free(&r.files);
        arena_free(&r.arena);
        if (status != GANDER_OK)
            return FAIL(err, status, "%s", cause.message);
    }
    return GANDER_OK;
}

gander_status gander_list_models(gander_model_visitor visit, void *user, gander_error *err)
{
    if (!visit)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_list_models() needs a function to call");
    Arena arena = {0};
    gander_status status = list_cache(&arena, visit, user, err);
    arena_free(&arena);
    return status == GANDER_OK ? ollama_list(visit, user, err) : status;
}
