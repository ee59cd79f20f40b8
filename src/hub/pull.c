/* From a name to a path: what the cache can give, and then whether the hub has better. */
#include "hub/pull.h"

#include "base/file.h"
#include "hub/choose.h"
#include "hub/preview.h"

#include <string.h>

typedef struct Pull {
    gander_pull_options options;
    const PullScreen *screen;
    HubName name;
    Cache cache;
    Client client;
    Snapshot cached, newest;
    Path path; /* The answer so far. */
} Pull;

/* Sets the answer, if all that the name needs from `snapshot` can be had. */
static gander_status resolve(Pull *pull, Snapshot *snapshot, gander_error *err)
{
    Path chosen;
    TRY(choose_files(snapshot, &pull->name, pull->options.tokenizer_only, chosen, err));
    TRY(snapshot_confirm(snapshot, err));
    if (pull->screen && snapshot->client)
        TRY(preview_snapshot(snapshot, pull->screen, err));
    TRY(snapshot_fetch_wanted(snapshot, err));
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

/* These end a pull, whichever other source might still serve. */
static bool is_fatal(gander_status status)
{
    return status == GANDER_ERROR_CANCELLED || status == GANDER_ERROR_MEMORY;
}

/* Tries each route until the hub answers one, for better or worse. If it answers none, the first
 * failure is the one that says most. *listed tells whether the last try got as far as a listing. */
static gander_status resolve_newest(Pull *pull, bool have_cached, bool *listed, gander_error *err)
{
    Client *client = &pull->client;
    TRY(client_open(client, &pull->name, &pull->options.progress, err));
    gander_error first = {0};
    bool is_api_down = false;
    for (Route route = ROUTE_COMMIT; route < N_ROUTES; route++) {
        if (is_api_down && route != ROUTE_PROBE)
            continue;
        client->hurried = have_cached || is_api_down;
        gander_status status = snapshot_list(&pull->newest, route, err);
        client->hurried = false;
        *listed = status == GANDER_OK;
        if (*listed)
            status = resolve(pull, &pull->newest, err);
        /* Files may be served while the API is silent or over its own rate limit. Most likely they
         * are not, so they get one quick try. */
        is_api_down = client->gave_up && !client->unanswered && !*listed && !have_cached;
        if (status == GANDER_OK || is_fatal(status) || !(client->unanswered || is_api_down))
            return status;
        if (route == ROUTE_COMMIT)
            first = *err;
    }
    *err = first;
    return first.status;
}

static gander_status pull_from_hub(Pull *pull, gander_error *err)
{
    TRY(cache_locate(&pull->cache, &pull->name, err));
    pull->cached = (Snapshot){&pull->cache, &pull->options.progress};
    pull->newest = (Snapshot){&pull->cache, &pull->options.progress, &pull->client};

    gander_status status = resolve_cached(pull, err);
    bool have_cached = status == GANDER_OK;
    bool settled = pull->options.prefer_cache || is_hash(pull->name.revision, SHA1_DIGITS);
    if (is_fatal(status) || (have_cached && settled && !pull->cached.scanned))
        return status;
    if (pull->options.offline || settings_offline()) {
        if (!have_cached)
            error_set(err, status, "%s; to download, %s", err->message,
                      pull->options.offline ? "leave offline mode"
                                            : "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE");
        return status;
    }

    bool listed = false;
    status = resolve_newest(pull, have_cached, &listed, err);
    if (status != GANDER_OK)
        return have_cached && !listed && !is_fatal(status) ? GANDER_OK : status;
    /* A tokenizer or a setting alone must not put a cached model out of reach. */
    if (!snapshot_wants_weights(&pull->newest) && snapshot_holds_weights(&pull->cached))
        return GANDER_OK;
    /* Last, so that an update that fails leaves the older snapshot in use. */
    return cache_write_ref(&pull->cache, pull->newest.commit, err);
}

static gander_status locate(Pull *pull, const char *name, gander_error *err)
{
    if (path_exists(name))
        return path_format(pull->path, err, "%s", name);
    Path endpoint;
    TRY(settings_endpoint(endpoint, err));
    TRY(hub_name_parse(name, endpoint, &pull->name, err));
    gander_status status = pull_from_hub(pull, err);
    /* With a folder "models" at hand, "models/gose" was more likely meant as a path. */
    if ((status == GANDER_ERROR_NOT_FOUND || status == GANDER_ERROR_NETWORK) &&
        path_is_folder(pull->name.owner))
        return error_at(err, status, "no such file or folder, and as a hub name");
    return status;
}

gander_status pull_screened(const char *name, const gander_pull_options *options,
                            const PullScreen *screen, char **path, gander_error *err)
{
    if (path)
        *path = NULL;
    if (!name || !*name || !path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no model is named; give a path or org/repo");
    Pull *pull = mem_alloc(1, sizeof *pull);
    if (!pull)
        return FAIL_MEMORY(err);
    pull->screen = screen;
    gander_error cause = {0}; /* Setbacks on the way to success must not show in `err`. */
    gander_status status = options_read(&pull->options, sizeof pull->options, options, &cause);
    if (status == GANDER_OK)
        status = error_at(&cause, locate(pull, name, &cause), name);
    if (status == GANDER_OK) {
        *path = strdup(pull->path);
        status = *path ? GANDER_OK : FAIL_MEMORY(&cause);
    }
    client_close(&pull->client);
    listing_free(&pull->cached.listing);
    listing_free(&pull->newest.listing);
    free(pull);
    return status == GANDER_OK ? status : FAIL(err, status, "%s", cause.message);
}

gander_status gander_pull(const char *name, const gander_pull_options *options, char **path,
                          gander_error *err)
{
    return pull_screened(name, options, NULL, path, err);
}
