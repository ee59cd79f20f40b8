#include "hub/client.h"

#include "base/machine.h"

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

/* When it is full, it is too long for path_format(). */
typedef struct Escaped {
    char text[sizeof(Path) + sizeof "%00"];
} Escaped;

static Escaped escape(const char *text, bool keep_slashes)
{
    Escaped out = {""};
    for (size_t length = 0; *text && length < sizeof(Path); text++) {
        unsigned char c = (unsigned char)*text;
        bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
                     strchr("0123456789._-", c) || (c == '/' && keep_slashes);
        length += (size_t)snprintf(out.text + length, sizeof "%00", plain ? "%c" : "%%%02X", c);
    }
    return out;
}

gander_status client_api_url(const Client *client, const char *question, const char *revision,
                             const char *query, Path out, gander_error *err)
{
    return path_format(out, err, "%s/api/models/%s/%s/%s/%s%s", client->settings.endpoint,
                       client->name->owner, client->name->model, question,
                       escape(revision, false).text, query);
}

gander_status client_file_url(const Client *client, const char *revision, const char *path,
                              Path out, gander_error *err)
{
    return path_format(out, err, "%s/%s/%s/resolve/%s/%s", client->settings.endpoint,
                       client->name->owner, client->name->model, escape(revision, false).text,
                       escape(path, true).text);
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

static bool denies_access(const Reply *reply)
{
    return reply->from_hub && (reply->status == 401 || reply->status == 403);
}

/* Whether the reply may only mean that this server does not take this kind of request, as many
 * mirrors do not. The hub itself says so when the trouble is with the repository. */
static bool leaves_unanswered(const Reply *reply)
{
    return reply->from_hub && reply->status >= 400 && reply->status != 429 &&
           strcmp(reply->error_code, "RepoNotFound") != 0 &&
           strcmp(reply->error_code, "GatedRepo") != 0;
}

static gander_status explain_refusal(const Client *client, const Reply *reply, gander_error *err)
{
    bool has_token = client->settings.token[0] != '\0';
    const char *code = reply->error_code;
    if (strcmp(code, "GatedRepo") == 0)
        return FAIL(
            err, GANDER_ERROR_NETWORK,
            "the repository is gated; accept its terms at https://huggingface.co/%s/%s %s",
            client->name->owner, client->name->model,
            has_token
                ? "with the account that your token belongs to, and check that the token is valid"
                : "and set HF_TOKEN to an access token");
    if (strcmp(code, "RevisionNotFound") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "the repository has no branch, tag or commit %s; name one that it has as "
                    "org/repo@REVISION, with %%2F for any slash in it",
                    client->name->revision);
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
    if (denies_access(reply) || (reply->from_hub && reply->status == 404))
        return explain_refusal(client, reply, err);
    return FAIL(err, GANDER_ERROR_NETWORK, "%s answers HTTP %ld; try again later", reply->origin,
                reply->status);
}

/* An expired token gets even a public model refused, so a refusal is tried again the other way:
 * without the token, or with it if it had been dropped. The way that works is kept. */
static gander_status send_either_way(Client *client, Request request, Reply *reply,
                                     gander_error *err)
{
    request.anonymous = client->anonymous;
    TRY(http_send(client->http, &request, reply, err));
    if (!denies_access(reply) || !client->settings.token[0])
        return GANDER_OK;
    Reply other;
    request.anonymous = !request.anonymous;
    TRY(http_send(client->http, &request, &other, err));
    if (!denies_access(&other)) {
        *reply = other;
        client->anonymous = request.anonymous;
    }
    return GANDER_OK;
}

gander_status client_send(Client *client, Request request, Reply *reply, gander_error *err)
{
    client->unanswered = client->gave_up = false;
    if (client->hurried)
        request.timeout = fmin(request.timeout, HURRIED_TIMEOUT);
    const Body *resumable = request.body && request.body->total > 0 ? request.body : NULL;
    uint64_t furthest = resumable ? resumable->received : 0;
    for (int fruitless = 0;;) {
        TRY(send_either_way(client, request, reply, err));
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
            asked > LONGEST_WAIT) {
            client->gave_up = true;
            client->unanswered = leaves_unanswered(reply);
            return explain(client, reply, err);
        }
        TRY(progress_wait(fmax(asked, ldexp(0.1, fruitless)), client->progress,
                          "waiting to try again", err));
    }
}
