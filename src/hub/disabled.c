/* In a build without libcurl and OpenSSL the hub is always out of reach, and the cache still
 * serves. */
#include "hub/digest.h"
#include "hub/http.h"

#if !GANDER_HUB

static gander_status refuse(gander_error *err)
{
    return FAIL(err, GANDER_ERROR_NETWORK,
                "this build cannot download; give a local path, or build with -DGANDER_HUB=ON");
}

gander_status http_open(const HubSettings *settings, const gander_progress *progress, Http **out,
                        gander_error *err)
{
    (void)settings, (void)progress;
    *out = NULL;
    return refuse(err);
}

void http_close(Http *http)
{
    (void)http;
}

gander_status http_send(Http *http, const Request *request, Reply *reply, gander_error *err)
{
    (void)http, (void)request, (void)reply;
    return refuse(err);
}

gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err)
{
    (void)stream, (void)path, (void)file, (void)progress, (void)matches;
    return refuse(err);
}

#endif
