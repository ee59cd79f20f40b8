#include "hub/download.h"

#include "base/file.h"
#include "hub/digest.h"

#include <inttypes.h>

typedef struct Download {
    Client *client;
    const RepoFile *file;
    Path url;
    Path partial; /* Not ".incomplete": huggingface_hub takes those for its own. */
    FILE *stream;
} Download;

static gander_status cut_to(const Download *download, uint64_t size, gander_error *err)
{
    if (!stream_truncate(download->stream, size))
        return FAIL_ERRNO(err, "write", download->partial);
    return GANDER_OK;
}

static gander_status write_partial(void *user, uint64_t offset, const void *bytes, size_t size,
                                   gander_error *err)
{
    const Download *download = user;
    if (offset + size > download->file->size) {
        TRY(cut_to(download, 0, err));
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "the hub sends more than the %" PRIu64 " bytes that it listed; try again later",
                    download->file->size);
    }
    if (offset == 0)
        TRY(cut_to(download, 0, err));
    if (fseek(download->stream, (long)offset, SEEK_SET) != 0 ||
        fwrite(bytes, 1, size, download->stream) != size)
        return FAIL_ERRNO(err, "write", download->partial);
    return GANDER_OK;
}

/* Better to say so now than to fill the disk first. */
static gander_status check_room(const Download *download, uint64_t needed, gander_error *err)
{
    uint64_t room = stream_free_space(download->stream);
    if (needed <= room)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_IO,
                "it needs %.1f MB, but the cache's disk has %.1f MB free; free some space, or set "
                "HF_HUB_CACHE to a folder on another disk",
                (double)needed / 1e6, (double)room / 1e6);
}

/* Fetches all from `start` on, and checks the whole. */
static gander_status complete(Download *download, uint64_t start, bool *sound, gander_error *err)
{
    Client *client = download->client;
    const RepoFile *file = download->file;
    TRY(cut_to(download, start, err));
    if (start < file->size) {
        TRY(check_room(download, file->size - start, err));
        Body body = {write_partial, download, .received = start, .total = file->size};
        Request request = {download->url, path_file_name(file->path),
                           client->settings.download_timeout, &body};
        Reply reply;
        TRY(client_send(client, request, &reply, err));
        TRY(progress_report(client->progress, request.task, file->size, file->size, err));
    }
    *sound = file->is_opaque;
    if (*sound)
        return GANDER_OK;
    return digest_check(download->stream, download->partial, file, client->progress, sound, err);
}

static gander_status fill_partial(Download *download, gander_error *err)
{
    uint64_t kept = stream_info(download->stream).stamp.size;
    uint64_t start = kept <= download->file->size ? kept : 0;
    bool sound = false;
    TRY(complete(download, start, &sound, err));
    if (!sound && start > 0) /* The damage may be in what an earlier run left. */
        TRY(complete(download, 0, &sound, err));
    if (!sound) {
        TRY(cut_to(download, 0, err));
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "what arrived does not match its hash, and was discarded; try again, or use "
                    "another HF_ENDPOINT");
    }
    return stream_sync(download->stream) ? GANDER_OK : FAIL_ERRNO(err, "write", download->partial);
}

gander_status download_blob(Client *client, const char *revision, const RepoFile *file,
                            const char *blob, gander_error *err)
{
    Download download = {.client = client, .file = file};
    TRY(client_file_url(client, revision, file->path, download.url, err));
    TRY(path_format(download.partial, err, "%s.gander-part", blob));
    TRY(path_make_folders(blob, 0777, err));
    if (!(download.stream = stream_open_or_create(download.partial, 0666)))
        return FAIL_ERRNO(err, "write", download.partial);
    gander_status status = fill_partial(&download, err);
    if (status == GANDER_OK && rename(download.partial, blob) != 0)
        status = FAIL_ERRNO(err, "write", blob);
    if (status != GANDER_OK && stream_info(download.stream).stamp.size == 0)
        remove(download.partial);
    fclose(download.stream);
    return status;
}
