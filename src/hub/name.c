/* The forms are, after an optional address of the hub:
 *
 *     OWNER/MODEL[@REVISION][:TAG | /PATH]
 *     OWNER/MODEL/(tree | blob | resolve | raw | commit)/REVISION[/PATH]
 */
#include "hub/name.h"
#include "base/file.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

gander_status path_format(Path out, gander_error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out, sizeof(Path), format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof(Path))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%.80s... is too long; use a shorter name", out);
    return GANDER_OK;
}

bool path_stays_inside(const char *path)
{
    while (path) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        if (!path[length])
            return true;
        path += length + 1;
    }
    return false;
}

bool is_hash(const char *text, size_t n_digits)
{
    return text && strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

/* The forms are, after an optional address of the hub:
 *
 *     OWNER/MODEL[@REVISION][:TAG | /PATH]
 *     OWNER/MODEL/(tree | blob | resolve | raw | commit)/REVISION[/PATH] */

/* Moves *text past `prefix`, if it begins so in either letter case. */
static bool take(char **text, const char *prefix)
{
    size_t length = strlen(prefix);
    if (!caseless_starts_with(*text, prefix))
        return false;
    *text += length;
    return true;
}

static void trim_end(char *text)
{
    size_t length = strlen(text);
    while (length > 0 && (text[length - 1] == '/' || isspace((unsigned char)text[length - 1])))
        text[--length] = '\0';
}

static void squeeze_slashes(char *text)
{
    for (char *twice = strstr(text, "//"); twice; twice = strstr(twice, "//"))
        memmove(twice, twice + 1, strlen(twice));
}

/* Turns "%20" into a space, and so on. */
static void unescape(char *text)
{
    for (char *at = strchr(text, '%'); at; at = strchr(at + 1, '%')) {
        if (!isxdigit((unsigned char)at[1]) || !isxdigit((unsigned char)at[2]))
            continue;
        const char digits[] = {at[1], at[2], '\0'};
        *at = (char)strtol(digits, NULL, 16);
        memmove(at + 1, at + 3, strlen(at + 3) + 1);
    }
}

/* Moves *text past the web address of the hub, with or without its scheme. */
static bool take_site(char **text, const char *endpoint)
{
    const char *scheme_end = strstr(endpoint, "://");
    const char *const sites[] = {"huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co",
                                 scheme_end ? scheme_end + strlen("://") : endpoint};
    char *start = *text;
    if (!take(&start, "https://"))
        take(&start, "http://");
    for (size_t i = 0; i < COUNT_OF(sites); i++) {
        char *rest = start;
        if (take(&rest, sites[i]) && *rest == '/') {
            *text = rest;
            return true;
        }
    }
    return false;
}

/* Cuts a link's query and fragment off. Returns the file that the query chooses, as it does on the
 * page of a GGUF repository, or NULL. */
static char *cut_query(char *link)
{
    link[strcspn(link, "#")] = '\0';
    char *query = strchr(link, '?');
    if (!query)
        return NULL;
    *query++ = '\0';
    char *file = strstr(query, "show_file_info=");
    if (!file)
        return NULL;
    file[strcspn(file, "&")] = '\0';
    return strchr(file, '=') + 1;
}

/* Copies the owner or model at *text and moves past it. The hub forbids "--", which separates the
 * two in the cache. */
static bool take_part(char **text, char part[MAX_NAME_PART + 1])
{
    size_t length = strspn(*text, LETTERS_AND_DIGITS "._-");
    if (length == 0 || length > MAX_NAME_PART)
        return false;
    memcpy(part, *text, length);
    part[length] = '\0';
    *text += length;
    return part[0] != '.' && part[0] != '-' && !strstr(part, "--") && !strstr(part, "..");
}

/* A slash ends a revision, except in the likes of refs/pr/7. Others write theirs as %2F. */
static void take_revision(char **text, HubName *out)
{
    char *end = *text, *revision = out->revision;
    out->has_revision = true;
    if (take(&end, "refs/")) {
        end += strcspn(end, "/:");
        take(&end, "/");
    }
    end += strcspn(end, "/:");
    memcpy(revision, *text, (size_t)(end - *text));
    revision[end - *text] = '\0';
    unescape(revision);
    *text = end;
}

/* Moves *text past the word that comes before the revision in a link to a file or folder. */
static bool take_page(char **text)
{
    return take(text, "/tree/") || take(text, "/blob/") || take(text, "/resolve/") ||
           take(text, "/raw/") || take(text, "/commit/");
}

static bool take_tag(char *text, HubName *out)
{
    char *at = strchr(text, '@'); /* The revision may come after the tag too. */
    if (at) {
        *at++ = '\0';
        take_revision(&at, out);
    }
    out->has_tag = true;
    out->tag = caseless_equals(text, "latest") ? NULL : text; /* Ollama's word for no tag. */
    return *text && !(at && *at);
}

static bool has_file_suffix(const char *text)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st",    ".pth", ".bin",
                                           ".json", ".jinja",       ".model", ".txt", ".tiktoken"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(text, suffixes[i]))
            return true;
    return false;
}

static bool looks_like_a_path(const HubName *name)
{
    Path folder;
    if (!name->file)
        return !name->tag && has_file_suffix(name->model);
    return path_format(folder, NULL, "%s/%s", name->owner, name->model) == GANDER_OK &&
           path_is_folder(folder);
}

static bool parse(char *text, bool is_link, HubName *out)
{
    char *file = is_link || strstr(text, "?download=") ? cut_query(text) : NULL;
    trim_end(text);
    squeeze_slashes(text);
    if (!take_part(&text, out->owner) || !take(&text, "/") || !take_part(&text, out->model))
        return false;
    if (path_has_suffix(out->model, ".git")) /* As in the address that git clones. */
        *strrchr(out->model, '.') = '\0';
    bool is_page = take_page(&text);
    if (is_page || take(&text, "@"))
        take_revision(&text, out);
    if (take(&text, ":"))
        return take_tag(text, out);
    if (take(&text, "/"))
        file = text;
    else if (*text)
        return false;
    if (file && (is_link || is_page))
        unescape(file);
    out->file = file;
    return !file || path_stays_inside(file);
}

gander_status hub_name_parse(const char *text, const char *endpoint, HubName *out,
                             gander_error *err)
{
    *out = (HubName){.revision = "main"};
    TRY(path_format(out->text, err, "%s", text + strspn(text, " \t\r\n")));
    char *rest = out->text;
    bool is_link = take_site(&rest, endpoint), is_uri = !is_link && take(&rest, "hf://");
    if (is_link || is_uri) {
        rest += strspn(rest, "/");
        if (take(&rest, "datasets/") || take(&rest, "spaces/") || take(&rest, "collections/"))
            return FAIL(err, GANDER_ERROR_NOT_FOUND,
                        "this part of the hub holds no models; give the address of a model's page");
        take(&rest, "models/");
    } else if (strstr(rest, "://")) {
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this address is not on the hub; download the file and give its path, or set "
                    "HF_ENDPOINT if the site is a mirror of the hub");
    }
    bool is_valid = parse(rest, is_link, out) && path_stays_inside(out->revision);
    if (!is_valid && (is_link || is_uri))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this address names no model; give that of a model's page or file, or a hub "
                    "name such as org/repo");
    if (!is_valid || (!is_link && !is_uri && looks_like_a_path(out)))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no such file or folder; check the path, or give a hub name such as org/repo");
    return GANDER_OK;
}
