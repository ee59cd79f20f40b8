#include "hub/name.h"

#include "base/file.h"
#include "hub/path.h"

#include <string.h>

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

/* Copies the owner or model at *text and moves past it. The hub forbids "--", which separates the
 * two in the cache. */
static bool take_part(const char **text, char part[MAX_NAME_PART + 1])
{
    size_t length = strspn(*text, LETTERS_AND_DIGITS "._-");
    if (length == 0 || length > MAX_NAME_PART)
        return false;
    memcpy(part, *text, length);
    part[length] = '\0';
    *text += length;
    return part[0] != '.' && part[0] != '-' && !strstr(part, "--") && !strstr(part, "..");
}

static bool has_file_suffix(const char *text)
{
    static const char *const suffixes[] = {".gguf", ".safetensors", ".st",    ".pth", ".bin",
                                           ".json", ".jinja",       ".model", ".txt"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (path_has_suffix(text, suffixes[i]))
            return true;
    return false;
}

static bool is_local_folder(const HubName *name)
{
    Path folder;
    return path_format(folder, NULL, "%s/%s", name->owner, name->model) == GANDER_OK &&
           path_is_folder(folder);
}

static bool parse(const char *text, HubName *out)
{
    if (!take_part(&text, out->owner) || *text++ != '/' || !take_part(&text, out->model))
        return false;
    switch (*text) {
    case '\0':
        return !has_file_suffix(out->model);
    case ':':
        out->tag = text + 1;
        return out->tag[0] != '\0';
    case '/':
        out->file = text + 1;
        return path_stays_inside(out->file) && !is_local_folder(out);
    default:
        return false;
    }
}

gander_status hub_name_parse(const char *text, HubName *out, gander_error *err)
{
    *out = (HubName){0};
    if (!parse(text, out))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no such file or folder; check the path, or give a hub name such as org/repo");
    return GANDER_OK;
}
