#include "hub/variant.h"

#include "base/file.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* What a name with no tag gets, best first. */
static const char *const PREFERRED_TAGS[] = {"Q8_0", "Q4_0", "F16", "BF16", "F32"};

typedef struct Filter {
    const char *folder;
    const char *tag; /* NULL for any. */
    bool gguf_only;
} Filter;

bool part_name_parse(const char *path, PartName *out)
{
    const char *name = path_file_name(path), *of = NULL;
    for (const char *next = strstr(name, "-of-"); next; next = strstr(next + 1, "-of-"))
        of = next;
    if (!of || !isdigit((unsigned char)of[4]))
        return false;
    const char *number = of;
    while (number > name && isdigit((unsigned char)number[-1]))
        number--;
    char *end;
    *out = (PartName){.stem_length = (int)(number - path),
                      .n_digits = (int)(of - number),
                      .number = strtoul(number, NULL, 10),
                      .count = strtoul(of + 4, &end, 10)};
    return number > name && number < of && number[-1] == '-' && *end == '.';
}

/* F16 is not found in BF16, nor Q4_K or K_M in Q4_K_M, but Q8_0 is in goose_q8_0.gguf. */
static bool has_tag(const char *path, const char *tag)
{
    size_t length = strlen(tag), first_digit = strcspn(tag, "0123456789_");
    bool names_type = first_digit > 0 && isdigit((unsigned char)tag[first_digit]);
    for (const char *at = strcasestr(path, tag); at; at = strcasestr(at + 1, tag)) {
        bool starts = at == path || strchr("-./", at[-1]) || (at[-1] == '_' && names_type);
        if (starts && strchr("-./", at[length]))
            return true;
    }
    return false;
}

static bool passes(const Filter *filter, const char *path)
{
    const char *name = path_file_name(path);
    PartName part;
    if (strncmp(path, filter->folder, strlen(filter->folder)) != 0 ||
        (part_name_parse(path, &part) && part.number != 1))
        return false;
    if (!path_has_suffix(name, ".gguf"))
        return !filter->gguf_only &&
               (path_has_suffix(name, ".pth") || path_has_suffix(name, ".safetensors") ||
                path_has_suffix(name, ".st"));
    /* Vision projectors and importance matrices are GGUF files, but no models. */
    return !strcasestr(name, "mmproj") && !path_has_suffix(name, "imatrix.gguf") &&
           (!filter->tag || has_tag(path, filter->tag));
}

/* Counts the models that pass, and gives the last. */
static size_t search(const Listing *listing, const Filter *filter, RepoFile **last)
{
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++)
        if (passes(filter, listing->files[i].path)) {
            *last = &listing->files[i];
            count++;
        }
    return count;
}

static gander_status fail_with_choices(const Listing *listing, const Filter *filter,
                                       const char *cause, gander_error *err)
{
    char choices[600] = "", more[48] = "";
    size_t length = 0, left_out = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const char *path = listing->files[i].path;
        if (!passes(filter, path))
            continue;
        if (left_out > 0 || length + strlen(path) + sizeof ", " > sizeof choices)
            left_out++;
        else
            length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s",
                                       length > 0 ? ", " : "", path);
    }
    if (left_out > 0)
        snprintf(more, sizeof more, " and %zu more", left_out);
    return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s; name one as org/repo/FILE, from %s%s", cause,
                choices, more);
}

gander_status variant_pick(const Listing *listing, const char *folder, const char *tag,
                           RepoFile **out, gander_error *err)
{
    const Filter any = {folder};
    if (search(listing, &any, out) == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "it has no safetensors, GGUF or PyTorch weights; check the name");
    Filter filter = {folder, tag, .gguf_only = true};
    size_t count = tag ? search(listing, &filter, out) : 0;
    if (tag && count == 0)
        return fail_with_choices(listing, &any, "no GGUF file has that tag", err);
    for (size_t i = 0; count == 0 && i < COUNT_OF(PREFERRED_TAGS); i++) {
        filter.tag = PREFERRED_TAGS[i];
        count = search(listing, &filter, out);
    }
    if (count == 0) {
        filter = any;
        count = search(listing, &filter, out);
    }
    return count == 1 ? GANDER_OK
                      : fail_with_choices(listing, &filter, "several models fit the name", err);
}
