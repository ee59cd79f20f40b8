/* Telling what a file is from its first bytes. Names mislead: a hub cache's blobs have none, and a
 * failed download has the right one. */
#include "format/names.h"
#include "format/readers.h"

#include <string.h>

static bool has_at(const Mapping *bytes, size_t offset, const char *text)
{
    size_t length = strlen(text);
    return offset + length <= bytes->size && memcmp(bytes->data + offset, text, length) == 0;
}

static bool is_web_page(const Mapping *bytes)
{
    static const char *const openings[] = {"<!doctype html", "<html", "<head", "<?xml"};
    size_t at = has_at(bytes, 0, "\xef\xbb\xbf") ? 3 : 0;
    while (at < bytes->size && bytes->data[at] && strchr(" \t\r\n", bytes->data[at]))
        at++;
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        size_t length = strlen(openings[i]);
        if (length <= bytes->size - at &&
            caseless_starts_with((const char *)bytes->data + at, openings[i]))
            return true;
    }
    return false;
}

gander_status check_download(const Mapping *bytes, const char *name, gander_error *err)
{
    if (bytes->size == 0)
        return FAIL_MISWRITTEN(err, "%s: the file is empty", name);
    if (has_at(bytes, 0, "version https://git-lfs"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: this is a Git LFS pointer, not the file itself; run `git lfs pull`, or "
                    "give gander the model's hub name",
                    name);
    if (is_web_page(bytes))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: this is an HTML page, not the file itself; use the page's download link, "
                    "or give gander the model's hub name",
                    name);
    return GANDER_OK;
}

/* The format has no magic number: it begins with a 64-bit length, then that much JSON. */
static bool is_safetensors(const Mapping *bytes)
{
    return has_at(bytes, 8, "{") && memcmp(bytes->data + 4, "\0\0\0\0", 4) == 0;
}

bool recognise_container(const Mapping *bytes, Container *out)
{
    if (has_at(bytes, 0, "GGUF"))
        *out = CONTAINER_GGUF;
    else if (has_at(bytes, 0, "PK\3\4"))
        *out = CONTAINER_PYTORCH;
    else if (is_safetensors(bytes))
        *out = CONTAINER_SAFETENSORS;
    else
        return false;
    return true;
}

bool is_checkpoint(const Mapping *bytes)
{
    Container container;
    return recognise_container(bytes, &container);
}

/* A pickled magic number, which from protocol 4 on comes after a frame header. */
static bool is_legacy_pytorch(const Mapping *bytes)
{
    const char *magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    return has_at(bytes, 2, magic) || has_at(bytes, 11, magic);
}

static bool is_legacy_ggml(const Mapping *bytes)
{
    return has_at(bytes, 0, "lmgg") || has_at(bytes, 0, "fmgg") || has_at(bytes, 0, "tjgg");
}

/* Text in UTF-8 has no NUL, and in UTF-16 it begins with a byte order mark. */
static bool looks_typed(const Mapping *bytes)
{
    return has_at(bytes, 0, "\xff\xfe") || !memchr(bytes->data, '\0', min_size(bytes->size, 4096));
}

gander_status detect_container(const Mapping *file, const char *name, Container *out,
                               gander_error *err)
{
    if (recognise_container(file, out))
        return GANDER_OK;
    if (file->size == 0 && names_weights(name))
        return FAIL_DAMAGED(err, "%s: the file is empty", name);
    TRY(check_download(file, name, err));
    if (is_legacy_pytorch(file))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: this is PyTorch's legacy format, from before version 1.6; load it and "
                    "save it again with a current PyTorch",
                    name);
    if (is_legacy_ggml(file))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: this is a GGML file, the format before GGUF; use the model's GGUF file or "
                    "its original weights",
                    name);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "%s: this is not a GGUF, safetensors or PyTorch file; name the model's weights or "
                "their folder%s",
                name, looks_typed(file) ? "" : ", or download it again");
}
