#include "hub/preview.h"

#include "hub/api.h"

#include <string.h>

/* Any other failure may lie with a server that takes no ranges. If it is real, downloading or
 * loading meets it again. */
static gander_status keep_refusal(gander_status status, bool has_headers)
{
    bool is_unfit =
        has_headers && (status == GANDER_ERROR_FORMAT || status == GANDER_ERROR_NOT_FOUND);
    bool is_kept =
        is_unfit || status == GANDER_ERROR_UNSUPPORTED || status == GANDER_ERROR_CANCELLED;
    return is_kept ? status : GANDER_OK;
}

static gander_status show_config(const Snapshot *snapshot, const RepoFile *file,
                                 const PullScreen *screen, gander_error *err)
{
    Path path;
    Checkpoint *config;
    TRY(snapshot_fetch(snapshot, file, path, err));
    TRY(checkpoint_open_outline(path, NULL, 0, &config, err));
    gander_status status = screen->config(config, err);
    checkpoint_close(config);
    return status;
}

/* Maps zeros of the file's size, which take no memory, and reads its header over the first. */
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

static gander_status show_headers(const Snapshot *snapshot, const RepoFile *first,
                                  const PullScreen *screen, gander_error *err)
{
    Path path;
    TRY(cache_snapshot_path(snapshot->cache, snapshot->commit, first->path, path, err));
    Outline *outlines = mem_alloc(snapshot->listing.count, sizeof *outlines);
    if (!outlines)
        return FAIL_MEMORY(err);
    size_t count = 0;
    gander_status status = read_outlines(snapshot, outlines, &count, err);
    Checkpoint *model;
    if (status == GANDER_OK)
        status = checkpoint_open_outline(path, outlines, count, &model, err);
    bool has_headers = status == GANDER_OK;
    if (has_headers)
        status = screen->model(model, screen->user, err);
    for (size_t i = 0; i < count; i++)
        file_unmap(&outlines[i].bytes);
    free(outlines);
    return keep_refusal(status, has_headers);
}

/* PyTorch's files keep their directory at the end, and so have no header to look at. */
static bool has_header(const RepoFile *file)
{
    return is_weights(file) && !path_has_suffix(file->path, ".bin") &&
           !path_has_suffix(file->path, ".pth");
}

gander_status preview_snapshot(const Snapshot *snapshot, const PullScreen *screen,
                               gander_error *err)
{
    const RepoFile *files = snapshot->listing.files, *end = files + snapshot->listing.count;
    for (const RepoFile *file = files; file < end; file++)
        if (file->wanted && strcmp(path_file_name(file->path), "config.json") == 0)
            TRY(show_config(snapshot, file, screen, err));
    TRY(snapshot_fetch_settings(snapshot, err));
    for (const RepoFile *file = files; file < end; file++)
        if (file->wanted && has_header(file) && !snapshot_holds(snapshot, file))
            return show_headers(snapshot, file, screen, err);
    return GANDER_OK;
}
