#include "hub/client.h"

#include "hub/clock.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    MAX_FRUITLESS_TRIES = 4,
    LONGEST_WAIT = 60,   /* In seconds. The user is told of a longer one, and not made to sit it. */
    HURRIED_TIMEOUT = 2, /* In seconds. */
};

gander_status client_open(Client *client, const HubName *name, const gander_progress *progress,
                          gander_error *err)
{
    *client = (Client){.name = name, .progress = progress};
    TRY(settings_read(&client->settings, err));
    return http_open(&client->settings, progress, &client->http, err);
}

void client_close(Client *client)
{
    http_close(client->http);
    client->http = NULL;
}

gander_status client_file_url(const Client *client, const char *commit, const char *path, Path out,
                              gander_error *err)
{
    char escaped[sizeof(Path) + sizeof "%00"] = ""; /* When full, too long for path_format(). */
    for (size_t length = 0; *path && length < sizeof(Path); path++) {
        unsigned char c = (unsigned char)*path;
        bool plain =
            (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || strchr("0123456789/._-", c);
        length += (size_t)snprintf(escaped + length, sizeof "%00", plain ? "%c" : "%%%02X", c);
    }
    return path_format(out, err, "%s/%s/%s/resolve/%s/%s", client->settings.endpoint,
                       client->name->owner, client->name->model, commit, escaped);
}

static bool is_success(const Reply *reply)
{
    return reply->status == 200 || reply->status == 206;
}

static bool may_pass(const Reply *reply)
{
    /* Storage refuses a signed address that has expired, and the next try gets a fresh one. */
    bool expired = reply->status == 403 && !reply->from_hub;
    return expired || reply->status == 0 || reply->status == 408 || reply->status == 429 ||
           reply->status >= 500;
}

static gander_status explain_refusal(const Client *client, const Reply *reply, gander_error *err)
{
    bool has_token = client->settings.token[0] != '\0';
    const char *code = reply->error_code;
    if (strcmp(code, "GatedRepo") == 0)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "the repository is gated; accept its terms at https://huggingface.co/%s/%s %s",
                    client->name->owner, client->name->model,
                    has_token ? "with the account that your token belongs to"
                              : "and set HF_TOKEN to an access token");
    if (strcmp(code, "RevisionNotFound") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "the repository has no main branch; download the one you want with `hf "
                    "download --revision`, and give its path");
    if (reply->status == 401 || strcmp(code, "RepoNotFound") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s has no such repository, or it is private; check the name, %s",
                    reply->origin,
                    has_token ? "and that your token is valid and may read it" : "or set HF_TOKEN");
    if (reply->status == 404)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "%s does not have it (HTTP 404); check the name and HF_ENDPOINT",
                    reply->origin);
    return FAIL(err, GANDER_ERROR_NETWORK,
                "%s refuses it (HTTP %ld), as a mirror does for models that it lacks; try another "
                "model, HF_ENDPOINT or HF_TOKEN",
                reply->origin, reply->status);
}

static gander_status explain(const Client *client, const Reply *reply, gander_error *err)
{
    if (reply->status == 0)
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "the connection to %s failed (%s); check the network and try again",
                    reply->origin, reply->breakdown);
    if (reply->status == 429) {
        char when[48] = "later";
        if (reply->retry_after > 0)
            snprintf(when, sizeof when, "in %ld s", reply->retry_after);
        return FAIL(err, GANDER_ERROR_NETWORK,
                    "%s has had too many requests (HTTP 429); try again %s%s", reply->origin, when,
                    client->settings.token[0] ? "" : ", or set HF_TOKEN");
    }
    if (reply->from_hub && (reply->status == 401 || reply->status == 403 || reply->status == 404))
        return explain_refusal(client, reply, err);
    return FAIL(err, GANDER_ERROR_NETWORK, "%s answers HTTP %ld; try again later", reply->origin,
                reply->status);
}

gander_status client_send(Client *client, Request request, Reply *reply, gander_error *err)
{
    if (client->hurried)
        request.timeout = fmin(request.timeout, HURRIED_TIMEOUT);
    const Body *resumable = request.body && request.body->total > 0 ? request.body : NULL;
    uint64_t furthest = resumable ? resumable->received : 0;
    for (int fruitless = 0;;) {
        TRY(http_send(client->http, &request, reply, err));
        if (is_success(reply)) {
            if (!resumable || resumable->received == resumable->total)
                return GANDER_OK;
            reply->status = 0;
            snprintf(reply->breakdown, sizeof reply->breakdown, "the file ends too soon");
        }
        /* A long download may break any number of times, so long as it gains ground. */
        if (resumable && resumable->received > furthest) {
            furthest = resumable->received;
            fruitless = 0;
        } else {
            fruitless++;
        }
        /* The hub states its rate limit in other replies too, where it asks for no wait. */
        double asked = reply->status == 429 ? (double)reply->retry_after : 0;
        if (client->hurried || !may_pass(reply) || fruitless == MAX_FRUITLESS_TRIES ||
            asked > LONGEST_WAIT)
            return explain(client, reply, err);
        TRY(clock_wait(fmax(asked, ldexp(0.1, fruitless)), client->progress, "waiting to try again",
                       err));
    }
}
