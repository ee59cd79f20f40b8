#include "hub/settings.h"

#include "base/file.h"
#include "base/machine.h"
#include "base/utf8.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT = 10 };

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_on(const char *name)
{
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = variable(name);
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (caseless_equals(value, yes[i]))
            return true;
    return false;
}

/* Joins `start` and `rest`, expanding a "~" that no shell has seen, as in a .env file. */
static gander_status expand(Path out, const char *start, const char *rest, gander_error *err)
{
    if (start[0] != '~' || (start[1] != '/' && start[1] != '\0'))
        return path_format(out, err, "%s%s", start, rest);
    Path room;
    const char *home = home_folder(room, sizeof room);
    if (!home)
        return FAIL(err, GANDER_ERROR_IO, "there is no home folder for the cache; set HF_HOME");
    return path_format(out, err, "%s%s%s", home, start + 1, rest);
}

/* `chosen` if it is not NULL, and otherwise `name` in Hugging Face's home folder. */
static gander_status locate(Path out, const char *chosen, const char *name, gander_error *err)
{
    if (chosen)
        return expand(out, chosen, "", err);
    const char *home = variable("HF_HOME"), *caches = variable("XDG_CACHE_HOME");
    Path rest;
    TRY(path_format(rest, err, "%s/%s", home ? "" : "/huggingface", name));
    return expand(out, home ? home : caches ? caches : "~/.cache", rest, err);
}

static gander_status set_token(Path token, const char *text, size_t length, const char *source,
                               gander_error *err)
{
    Text file = utf8_skip_mark((Text){text, length});
    TRY(utf8_check(file, source, err));
    text = file.bytes, length = file.length;
    for (; length > 0 && isspace((unsigned char)text[0]); length--)
        text++;
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    bool is_valid = length < sizeof(Path);
    for (size_t i = 0; is_valid && i < length; i++) /* A line break would start another header. */
        is_valid = text[i] > ' ' && text[i] <= '~';
    if (!is_valid)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s is not one access token; correct or remove it",
                    source);
    return path_format(token, err, "%.*s", (int)length, text);
}

static gander_status read_token(Path token, gander_error *err)
{
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return GANDER_OK;
    const char *name = variable("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *given = variable(name);
    if (given)
        return set_token(token, given, strlen(given), name, err);
    Path path;
    if (locate(path, variable("HF_TOKEN_PATH"), "token", NULL) != GANDER_OK || !path_exists(path))
        return GANDER_OK;
    Mapping file;
    TRY(file_map(path, &file, err));
    gander_status status = set_token(token, (const char *)file.data, file.size, path, err);
    file_unmap(&file);
    return status;
}

static gander_status read_seconds(const char *name, double *out, gander_error *err)
{
    const char *text = variable(name);
    char *end = NULL;
    *out = text ? strtod(text, &end) : DEFAULT_TIMEOUT;
    if (text && (*end || !(*out > 0)))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s is \"%s\"; set it to a number of seconds", name,
                    text);
    return GANDER_OK;
}

gander_status settings_endpoint(Path out, gander_error *err)
{
    const char *endpoint = variable("HF_ENDPOINT");
    TRY(path_format(out, err, "%s", endpoint ? endpoint : "https://huggingface.co"));
    while (path_has_suffix(out, "/"))
        out[strlen(out) - 1] = '\0';
    return GANDER_OK;
}

gander_status settings_read(HubSettings *out, gander_error *err)
{
    *out =
        (HubSettings){.ca_file = variable("SSL_CERT_FILE"), .ca_folder = variable("SSL_CERT_DIR")};
    TRY(settings_endpoint(out->endpoint, err));
    TRY(read_seconds("HF_HUB_ETAG_TIMEOUT", &out->metadata_timeout, err));
    TRY(read_seconds("HF_HUB_DOWNLOAD_TIMEOUT", &out->download_timeout, err));
    return read_token(out->token, err);
}

gander_status settings_cache_root(Path out, gander_error *err)
{
    const char *chosen = variable("HF_HUB_CACHE");
    return locate(out, chosen ? chosen : variable("HUGGINGFACE_HUB_CACHE"), "hub", err);
}

bool settings_offline(void)
{
    return is_on(variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE");
}
