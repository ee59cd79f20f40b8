/* From a name to a path. The cache is tried first, and then the hub is asked for anything newer. */
#include "hub/pull.h"
#include "format/names.h"
#include "hub/ollama.h"
#include "hub/snapshot.h"
#include "image/picture.h"

#include <string.h>

/* ---- Checking a model before its download ---- */

/* Keeps only the failures that are certainly the model's fault. Any other may come from a server
 * that ignores ranges, and if it is real, the download or the load will meet it again. */
static gander_status only_certain_failure(gander_status status, bool has_headers)
{
    bool is_unfit =
        has_headers && (status == GANDER_ERROR_FORMAT || status == GANDER_ERROR_NOT_FOUND);
    bool is_kept =
        is_unfit || status == GANDER_ERROR_UNSUPPORTED || status == GANDER_ERROR_CANCELLED;
    return is_kept ? status : GANDER_OK;
}

static gander_status check_config_file(const Snapshot *snapshot, const RepoFile *file,
                                       const PullChecks *checks, gander_error *err)
{
    Path path;
    Checkpoint *config;
    TRY(snapshot_fetch(snapshot, file, path, err));
    TRY(checkpoint_open_outline(path, NULL, 0, &config, err));
    gander_status status = checks->config(config, err);
    checkpoint_close(config);
    return status;
}

/* Maps zeros of the file's size, and downloads the file's header over their start. */
static gander_status read_outline(const Snapshot *snapshot, const RepoFile *file, Mapping *out,
                                  gander_error *err)
{
    if (!mapping_of_zeros(file->size,
                          out)) /* It is empty or too large, as downloading will tell. */
        return GANDER_OK;
    for (size_t have = 0;;) {
        size_t want = min_size(header_size_guess(&(Mapping){out->data, have}), file->size);
        if (want <= have)
            return GANDER_OK;
        if (!mapping_make_writable(out, want))
            return FAIL_MEMORY(err);
        TRY(api_read_prefix(snapshot->client, snapshot_source(snapshot), file, out->pages, have,
                            want, err));
        have = want;
    }
}

/* `outlines` has room for every file. *count is how many the caller must unmap. */
static gander_status read_outlines(const Snapshot *snapshot, Outline *outlines, size_t *count,
                                   gander_error *err)
{
    for (size_t i = 0; i < snapshot->listing.count; i++) {
        const RepoFile *file = &snapshot->listing.files[i];
        if (!file->wanted || !is_weights(file))
            continue;
        Outline *outline = &outlines[(*count)++];
        outline->name = file->path;
        TRY(read_outline(snapshot, file, &outline->bytes, err));
    }
    return GANDER_OK;
}

static gander_status open_outline(const Snapshot *snapshot, const RepoFile *first, Checkpoint **out,
                                  gander_error *err)
{
    Path path;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, first->path, path, err));
    Outline *outlines = mem_alloc(snapshot->listing.count, sizeof *outlines);
    if (!outlines)
        return FAIL_MEMORY(err);
    size_t count = 0;
    gander_status status = read_outlines(snapshot, outlines, &count, err);
    if (status == GANDER_OK)
        status = checkpoint_open_outline(path, outlines, count, out, err);
    for (size_t i = 0; i < count; i++)
        file_unmap(&outlines[i].bytes);
    free(outlines);
    return status;
}

/* `table` may be NULL. It becomes wanted, and is checked too, if the model lacks its own. */
static gander_status check_headers(const Snapshot *snapshot, const RepoFile *first, RepoFile *table,
                                   const PullChecks *checks, gander_error *err)
{
    Checkpoint *model;
    gander_status status = open_outline(snapshot, first, &model, err);
    if (status == GANDER_OK && table && checkpoint_lacks_table(model)) {
        checkpoint_close(model);
        table->wanted = true;
        status = open_outline(snapshot, first, &model, err);
    }
    bool has_headers = status == GANDER_OK;
    if (has_headers)
        status = checks->model(model, checks->user, err);
    return only_certain_failure(status, has_headers);
}

/* PyTorch's files keep their directory at the end, and so have no header to look at. */
static bool has_header(const RepoFile *file)
{
    return is_weights(file) && !path_has_suffix(file->path, ".bin") &&
           !path_has_suffix(file->path, ".pth");
}

/* Runs `checks` on the wanted config.json, and then on the headers of the wanted weights, which are
 * fetched by range requests. Afterwards, every wanted file but the weights is in the cache. */
static gander_status preview_snapshot(const Snapshot *snapshot, RepoFile *table,
                                      const PullChecks *checks, gander_error *err)
{
    const RepoFile *files = snapshot->listing.files, *end = files + snapshot->listing.count;
    for (const RepoFile *file = files; file < end; file++)
        if (file->wanted && strcmp(path_file_name(file->path), "config.json") == 0)
            TRY(check_config_file(snapshot, file, checks, err));
    TRY(snapshot_fetch_wanted(snapshot, false, err));
    for (const RepoFile *file = files; file < end; file++)
        if (file->wanted && has_header(file) && !snapshot_holds(snapshot, file))
            return check_headers(snapshot, file, table, checks, err);
    return GANDER_OK;
}

/* ---- Resolving a name ---- */

typedef struct Pull {
    gander_pull_options options;
    const PullChecks *checks;
    HubName name;
    Cache cache;
    Client client;
    Snapshot cached, newest;
    Path path; /* The best result so far. */
    /* Why that result lacks a file that only images need. Its status is GANDER_OK if none is. */
    gander_error image_failure;

    OllamaName ollama_name;
    OllamaEntry ollama_entry; /* Its manifest is empty unless Ollama's store has the name. */
    OllamaModel ollama;       /* Only if the result is from there. */
} Pull;

/* The file beside a chosen GGUF, or in `subfolder`, whose name suits it best; or NULL. Of two that
 * suit it alike, one that needs no download wins. */
static RepoFile *find_companion(const Snapshot *snapshot, const char *chosen, const char *subfolder,
                                size_t (*affinity)(const char *model_name, const char *name))
{
    const char *name = path_file_name(chosen);
    size_t folder_length = (size_t)(name - chosen), skipped = strlen(subfolder), best_score = 0;
    RepoFile *best = NULL;
    for (size_t i = 0; path_has_suffix(name, ".gguf") && i < snapshot->listing.count; i++) {
        RepoFile *file = &snapshot->listing.files[i];
        if (strncmp(file->path, chosen, folder_length) != 0)
            continue;
        const char *rest = file->path + folder_length;
        size_t score =
            2 * affinity(name, strncmp(rest, subfolder, skipped) ? rest : rest + skipped);
        score += score && snapshot_holds(snapshot, file);
        best = score > best_score ? file : best;
        best_score = max_size(score, best_score);
    }
    return best;
}

/* Fetches the draft head that is published beside a GGUF. The model runs without it, so a failure
 * that is not the user's wish to stop is passed over. */
static gander_status fetch_draft_head(const Snapshot *snapshot, const char *chosen,
                                      gander_error *err)
{
    const RepoFile *head = find_companion(snapshot, chosen, DRAFT_HEAD_FOLDER, draft_head_affinity);
    Path path;
    gander_status status = head ? snapshot_fetch(snapshot, head, path, err) : GANDER_OK;
    return status == GANDER_ERROR_CANCELLED ? status : GANDER_OK;
}

/* A table has tens of gigabytes, so only a model that lacks one gets it. This is for a model that
 * had no preview: one that was cached, or whose server ignores ranges. */
static gander_status fetch_missing_table(const Snapshot *snapshot, const char *chosen,
                                         const RepoFile *table, gander_error *err)
{
    Path path;
    Checkpoint *model;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, chosen, path, err));
    if (checkpoint_open(path, &model, NULL) != GANDER_OK) /* Loading will say why. */
        return GANDER_OK;
    bool lacks_table = checkpoint_lacks_table(model);
    checkpoint_close(model);
    return lacks_table ? snapshot_fetch(snapshot, table, path, err) : GANDER_OK;
}

/* Fetches a file of the repository, if it has one at that path. `out` is empty if not. */
static gander_status fetch_if_present(Snapshot *snapshot, const char *folder, const char *name,
                                      Path out, gander_error *err)
{
    Path path;
    *out = '\0';
    TRY(path_format(path, err, "%s%s", folder, name));
    TRY(snapshot_look_for(snapshot, path, err));
    const RepoFile *file = listing_find(&snapshot->listing, path);
    return file ? snapshot_fetch(snapshot, file, out, err) : GANDER_OK;
}

/* A Dense module has weights, in the first of two forms that is present. */
static gander_status fetch_module(Snapshot *snapshot, const char *root, json_object *module,
                                  gander_error *err)
{
    const char *within = json_member_string(module, "path");
    Path folder, path;
    if (!path_stays_inside(within))
        return GANDER_OK;
    TRY(path_format(folder, err, "%s%s/", root, within));
    TRY(fetch_if_present(snapshot, folder, "config.json", path, err));
    if (!path_has_suffix(json_text(json_member(module, "type")).bytes, ".Dense"))
        return GANDER_OK;
    TRY(fetch_if_present(snapshot, folder, "model.safetensors", path, err));
    return *path ? GANDER_OK : fetch_if_present(snapshot, folder, "pytorch_model.bin", path, err);
}

/* The config.json of the wanted model, or NULL if it has none or only its tokenizer is wanted. */
static const RepoFile *wanted_config(const Snapshot *snapshot)
{
    const RepoFile *config = NULL, *files = snapshot->listing.files;
    for (size_t i = 0; i < snapshot->listing.count; i++)
        if (files[i].wanted && strcmp(path_file_name(files[i].path), "config.json") == 0)
            config = &files[i];
    return snapshot_wants_weights(snapshot) ? config : NULL;
}

/* Fetches what sentence-transformers adds to an embedding model. These files are not marked as
 * wanted, since they are no part of its checkpoint, and a cached model loads without them. */
static gander_status fetch_modules(Snapshot *snapshot, gander_error *err)
{
    const RepoFile *config = wanted_config(snapshot);
    if (!config)
        return GANDER_OK;
    Path root, list, path;
    TRY(path_format(root, err, "%.*s", (int)(path_file_name(config->path) - config->path),
                    config->path));
    TRY(fetch_if_present(snapshot, root, "modules.json", list, err));
    if (!*list)
        return GANDER_OK;
    TRY(fetch_if_present(snapshot, root, "sentence_bert_config.json", path, err));
    TRY(fetch_if_present(snapshot, root, "config_sentence_transformers.json", path, err));
    json_object *modules;
    gander_status status = json_read_file(list, &modules, err);
    status = status == GANDER_ERROR_FORMAT ? GANDER_OK : status; /* Loading will say so. */
    size_t count =
        json_object_is_type(modules, json_type_array) ? json_object_array_length(modules) : 0;
    for (size_t i = 0; status == GANDER_OK && i < min_size(count, MAX_MODULES); i++)
        status = fetch_module(snapshot, root, json_object_array_get_idx(modules, i), err);
    json_object_put(modules);
    return status;
}

/* A model in transformers' layout holds its own tower, but says apart how to prepare an image. */
static gander_status fetch_processor(Snapshot *snapshot, const RepoFile *config, gander_error *err)
{
    Path root, path;
    json_object *settings = NULL;
    TRY(path_format(root, err, "%.*s", (int)(path_file_name(config->path) - config->path),
                    config->path));
    TRY(snapshot_fetch(snapshot, config, path, err));
    json_read_file(path, &settings, NULL); /* If it is unreadable, loading will say so. */
    bool has_tower = json_member(settings, "vision_config");
    json_object_put(settings);
    if (!has_tower)
        return GANDER_OK;
    TRY(fetch_if_present(snapshot, root, "preprocessor_config.json", path, err));
    return fetch_if_present(snapshot, root, "processor_config.json", path, err);
}

/* Other families publish mmproj files too, which gander cannot run. */
static bool can_use_tower(const char *model_path)
{
    Checkpoint *model;
    const char *architecture = "";
    if (check_pictures_are_built(NULL) != GANDER_OK ||
        checkpoint_open(model_path, &model, NULL) != GANDER_OK)
        return false;
    checkpoint_string(model, "general.architecture", &architecture, NULL);
    bool can = pattern_matches("qwen35*", architecture) || pattern_matches("qwen4*", architecture);
    checkpoint_close(model);
    return can;
}

static gander_status fetch_image_files(Snapshot *snapshot, const char *chosen, gander_error *err)
{
    const RepoFile *config = wanted_config(snapshot);
    if (config)
        return fetch_processor(snapshot, config, err);
    const RepoFile *tower = listing_find_tower(&snapshot->listing, chosen);
    Path path;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, chosen, path, err));
    return tower && can_use_tower(path) ? snapshot_fetch(snapshot, tower, path, err) : GANDER_OK;
}

/* These end a pull, whichever other source might still serve. */
static bool is_fatal(gander_status status)
{
    return status == GANDER_ERROR_CANCELLED || status == GANDER_ERROR_MEMORY;
}

/* Text needs none of these files, so a failure is only noted, and loading a cached model does not
 * even look for them. */
static gander_status add_image_files(Pull *pull, Snapshot *snapshot, const char *chosen,
                                     gander_error *err)
{
    if (pull->options.tokenizer_only || (pull->options.prefer_cache && !snapshot->client))
        return GANDER_OK;
    gander_status status = fetch_image_files(snapshot, chosen, &pull->image_failure);
    pull->image_failure.status = status;
    return is_fatal(status) ? FAIL(err, status, "%s", pull->image_failure.message) : GANDER_OK;
}

/* Sets pull->path, if every file that the name needs from `snapshot` can be had. */
static gander_status resolve(Pull *pull, Snapshot *snapshot, gander_error *err)
{
    Path chosen;
    TRY(choose_files(snapshot, &pull->name, pull->options.tokenizer_only, chosen, err));
    TRY(snapshot_confirm(snapshot, err));
    if (snapshot->client)
        TRY(fetch_modules(snapshot, err));
    RepoFile *table =
        pull->options.tokenizer_only ? NULL : find_companion(snapshot, chosen, "", table_affinity);
    if (pull->checks && snapshot->client)
        TRY(preview_snapshot(snapshot, table, pull->checks, err));
    /* The weights come last, so that a scan that finds them all finds the rest too. */
    TRY(snapshot_fetch_wanted(snapshot, false, err));
    TRY(snapshot_fetch_wanted(snapshot, true, err));
    if (table && !table->wanted)
        TRY(fetch_missing_table(snapshot, chosen, table, err));
    if (snapshot->client && !pull->options.tokenizer_only)
        TRY(fetch_draft_head(snapshot, chosen, err));
    TRY(add_image_files(pull, snapshot, chosen, err));
    return cache_snapshot_path(&pull->cache, snapshot->commit, chosen, pull->path, err);
}

static gander_status resolve_cached(Pull *pull, gander_error *err)
{
    TRY(snapshot_list_cached(&pull->cached, err));
    gander_status status = resolve(pull, &pull->cached, err);
    /* What a scan does not find, the repository may still have. */
    if (status == GANDER_ERROR_NOT_FOUND && pull->cached.scanned)
        return FAIL(err, status, "the cache has only a part of the repository");
    return status;
}

/* Tries each route until the hub accepts or refuses the name. If no route works, the first failure
 * is reported, as it says the most. *listed tells whether the last try got a listing. */
static gander_status resolve_newest(Pull *pull, bool have_cached, bool *listed, gander_error *err)
{
    Client *client = &pull->client;
    TRY(client_open(client, &pull->name, &pull->options.progress, err));
    gander_error first = {0};
    bool is_api_down = false;
    for (Route route = ROUTE_COMMIT; route < N_ROUTES; route++) {
        if (is_api_down && route != ROUTE_PROBE)
            continue;
        client->fails_fast = have_cached || is_api_down;
        gander_status status = snapshot_list(&pull->newest, route, err);
        client->fails_fast = false;
        *listed = status == GANDER_OK;
        if (*listed)
            status = resolve(pull, &pull->newest, err);
        /* The hub may serve files while its API is down or rate-limited. That is unlikely, so the
         * files get only one quick try. */
        is_api_down = client->gave_up && !client->may_fall_back && !*listed && !have_cached;
        if (status == GANDER_OK || is_fatal(status) || !(client->may_fall_back || is_api_down))
            return status;
        if (route == ROUTE_COMMIT)
            first = *err;
    }
    *err = first;
    return first.status;
}

static bool ollama_has_it(const Pull *pull)
{
    return *pull->ollama_entry.manifest;
}

static gander_status take_from_ollama(Pull *pull, gander_error *err)
{
    TRY(ollama_read(&pull->ollama_entry, &pull->ollama, err));
    return path_format(pull->path, err, "%s", pull->ollama.weights);
}

/* Ollama's copy of hf.co/org/repo:TAG is the file that the hub would send, so loading takes it. A
 * name with any other host was not meant for the hub. */
static bool spares_download(const Pull *pull)
{
    const OllamaName *name = &pull->ollama_name;
    if (!ollama_has_it(pull) || !name->has_host)
        return false;
    bool host_is_hub = strcmp(name->parts[OLLAMA_HOST], pull->name.owner) != 0;
    return host_is_hub ? pull->name.tag && pull->options.prefer_cache
                       : strchr(name->parts[OLLAMA_HOST], '.') != NULL;
}

static gander_status pull_from_hub(Pull *pull, gander_error *err)
{
    TRY(cache_locate(&pull->cache, &pull->name, err));
    pull->cached = (Snapshot){&pull->cache, &pull->options.progress};
    pull->newest = (Snapshot){&pull->cache, &pull->options.progress, &pull->client};

    gander_status status = resolve_cached(pull, err);
    bool have_cached = status == GANDER_OK;
    bool settled = pull->options.prefer_cache ||
                   (is_hash(pull->name.revision, SHA1_DIGITS) && !pull->image_failure.status);
    if (is_fatal(status) || (have_cached && settled && !pull->cached.scanned))
        return status;
    bool is_offline = pull->options.offline || settings_offline();
    if (!have_cached && ollama_has_it(pull) && (is_offline || spares_download(pull)))
        return take_from_ollama(pull, err);
    if (is_offline) {
        if (!have_cached)
            error_set(err, status, "%s; to download, %s", err->message,
                      pull->options.offline ? "leave offline mode"
                                            : "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE");
        return status;
    }

    bool listed = false;
    status = resolve_newest(pull, have_cached || ollama_has_it(pull), &listed, err);
    if (status != GANDER_OK && !have_cached && ollama_has_it(pull) && !is_fatal(status) &&
        (!listed || status == GANDER_ERROR_NOT_FOUND))
        return take_from_ollama(pull, err);
    if (status != GANDER_OK)
        return have_cached && !listed && !is_fatal(status) ? GANDER_OK : status;
    /* A tokenizer or a setting alone must not put a cached model out of reach. */
    if (!snapshot_wants_weights(&pull->newest) && snapshot_holds_weights(&pull->cached))
        return GANDER_OK;
    /* The ref is written last, so that an update that fails leaves the older snapshot in use. */
    gander_status lack = pull->image_failure.status;
    if (!lack || !have_cached)
        TRY(cache_write_ref(&pull->cache, pull->newest.commit, err));
    if (lack && !pull->options.prefer_cache)
        return FAIL(err, lack, "the model can take text, but not yet images: %s",
                    pull->image_failure.message);
    return GANDER_OK;
}

static gander_status locate(Pull *pull, const char *name, gander_error *err)
{
    if (path_exists(name))
        return path_format(pull->path, err, "%s", name);
    Path endpoint;
    TRY(settings_endpoint(endpoint, err));
    bool may_be_ollama = ollama_name_parse(name, &pull->ollama_name);
    if (may_be_ollama)
        TRY(ollama_find(&pull->ollama_name, &pull->ollama_entry, err));
    gander_status status = hub_name_parse(name, endpoint, &pull->name, err);
    if (status != GANDER_OK && ollama_has_it(pull))
        return take_from_ollama(pull, err);
    if (status != GANDER_OK && may_be_ollama && strchr(name, ':'))
        return FAIL(err, status,
                    "no such file or folder, and no such model in Ollama's store; check the name "
                    "with `gander list`, or get it with `ollama pull`");
    TRY(status);
    status = pull_from_hub(pull, err);
    /* With a folder "models" at hand, "models/gose" was more likely meant as a path. */
    if ((status == GANDER_ERROR_NOT_FOUND || status == GANDER_ERROR_NETWORK) &&
        path_is_folder(pull->name.owner))
        return error_at(err, status, "no such file or folder, and as a hub name");
    return status;
}

static gander_status give_result(const Pull *pull, char **path, Checkpoint **checkpoint,
                                 gander_error *err)
{
    if (path)
        return (*path = strdup(pull->path)) ? GANDER_OK : FAIL_MEMORY(err);
    TRY(checkpoint_open(pull->path, checkpoint, err));
    gander_status status = ollama_add_settings(&pull->ollama, *checkpoint, err);
    if (status != GANDER_OK) {
        checkpoint_close(*checkpoint);
        *checkpoint = NULL;
    }
    return status;
}

/* Gives the model's `path`, or if that is NULL, opens its `checkpoint`. */
static gander_status pull_model(const char *name, const gander_pull_options *options,
                                const PullChecks *checks, char **path, Checkpoint **checkpoint,
                                gander_error *err)
{
    if (!name || !*name || (!path && !checkpoint))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no model is named; give a path or org/repo");
    Pull *pull = mem_alloc(1, sizeof *pull);
    if (!pull)
        return FAIL_MEMORY(err);
    pull->checks = checks;
    gander_error cause = {0}; /* A failure that a fallback overcomes must not show in `err`. */
    gander_status status = options_read(&pull->options, sizeof pull->options, options, &cause);
    if (status == GANDER_OK)
        status = error_at(&cause, locate(pull, name, &cause), name);
    client_close(&pull->client);
    listing_free(&pull->cached.listing);
    listing_free(&pull->newest.listing);
    if (status == GANDER_OK)
        status = give_result(pull, path, checkpoint, &cause);
    free(pull);
    return status == GANDER_OK ? status : FAIL(err, status, "%s", cause.message);
}

gander_status pull_and_open(const char *name, const gander_pull_options *options,
                            const PullChecks *checks, Checkpoint **out, gander_error *err)
{
    *out = NULL;
    return pull_model(name, options, checks, NULL, out, err);
}

gander_status gander_pull(const char *name, const gander_pull_options *options, char **path,
                          gander_error *err)
{
    if (path)
        *path = NULL;
    return pull_model(name, options, NULL, path, NULL, err);
}
