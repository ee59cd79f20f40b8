#include "hub/variant.h"

#include "base/file.h"
#include "format/companions.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* What a name with no tag gets, best first. */
static const char *const PREFERRED_TAGS[] = {
    "Q8_0",   "Q4_0",    "F16",    "BF16", "F32",  "Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K",
    "Q5_K_M", "Q5_K_XL", "Q5_K_S", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL",  "FP16"};

/* Words that publishers put before a tag to name another mix of types, as in "UD-Q6_K". */
static const char *const QUALIFIERS[] = {"UD", "AD", "i1", "imat", "imatrix", "QAT"};

/* How well a path has a tag, worst first. */
typedef enum Fit {
    FIT_NONE,
    FIT_LONGER, /* As a part of a longer tag: Q6_K in "goose-UD-Q6_K" or "goose-Q6_K-pure". */
    FIT_SPLIT,  /* Exactly, in the first part of a split file. */
    FIT_EXACT,
} Fit;

typedef struct Filter {
    const char *folder;
    unsigned allowed_words; /* Those of companion_words() that mark no companion here. */
    const char *tag;        /* NULL for any model, in any format. */
    Fit fit;                /* The least that passes. */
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

static bool follows_qualifier(const char *path, const char *tag)
{
    const char *word = tag > path ? tag - 1 : tag;
    while (word > path && isalnum((unsigned char)word[-1]))
        word--;
    for (size_t i = 0; i < COUNT_OF(QUALIFIERS); i++)
        if (word + strlen(QUALIFIERS[i]) + 1 == tag &&
            strncasecmp(word, QUALIFIERS[i], strlen(QUALIFIERS[i])) == 0)
            return true;
    return false;
}

/* F16 is not found in BF16, nor Q4_K or K_M in Q4_K_M, but Q8_0 is in goose_q8_0.gguf. */
static Fit fit_of(const char *path, const char *tag)
{
    size_t length = strlen(tag), first_digit = strcspn(tag, "0123456789_");
    bool names_type = first_digit > 0 && isdigit((unsigned char)tag[first_digit]);
    PartName part;
    bool split = part_name_parse(path, &part);
    const char *stem_end = split ? path + part.stem_length - 1 : strrchr(path, '.');
    Fit fit = FIT_NONE; /* The last place counts, so a file's name goes before its folder's. */
    for (const char *at = strcasestr(path, tag); at; at = strcasestr(at + 1, tag)) {
        bool starts = at == path || strchr("-./", at[-1]) || (at[-1] == '_' && names_type);
        if (!starts || !strchr("-./", at[length]))
            continue;
        bool exact = (at + length >= stem_end || at[length] == '/') && !follows_qualifier(path, at);
        fit = !exact ? FIT_LONGER : split ? FIT_SPLIT : FIT_EXACT;
    }
    return fit;
}

/* Whether `path` is a file of weights under `folder`, or the first part of one. */
static bool is_candidate(const char *folder, const char *path)
{
    PartName part;
    if (strncmp(path, folder, strlen(folder)) != 0 ||
        (part_name_parse(path, &part) && part.number != 1))
        return false;
    return path_has_suffix(path, ".gguf") || path_has_suffix(path, ".pth") ||
           path_has_suffix(path, ".safetensors") || path_has_suffix(path, ".st");
}

static bool passes(const Filter *filter, const char *path)
{
    if (!is_candidate(filter->folder, path) || is_companion(path) ||
        companion_words(path) & ~filter->allowed_words)
        return false;
    return !filter->tag ||
           (path_has_suffix(path, ".gguf") && fit_of(path, filter->tag) >= filter->fit);
}

/* The words that every model has, and those that were asked for in the tag. */
static unsigned allowed_words(const Listing *listing, const char *folder, const char *tag)
{
    unsigned shared = ~0u;
    for (size_t i = 0; i < listing->count; i++) {
        const char *path = listing->files[i].path;
        if (is_candidate(folder, path) && !is_companion(path))
            shared &= companion_words(path);
    }
    return shared | (tag ? companion_words(tag) : 0);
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

/* The same for the models that fit `tag` best. It leaves `filter` passing just those. */
static size_t search_tag(const Listing *listing, Filter *filter, const char *tag, RepoFile **last)
{
    filter->tag = tag;
    for (filter->fit = FIT_EXACT;; filter->fit--) {
        size_t count = search(listing, filter, last);
        if (count > 0 || filter->fit == FIT_LONGER)
            return count;
    }
}

static gander_status fail_without_model(const Listing *listing, const char *folder,
                                        gander_error *err)
{
    for (size_t i = 0; i < listing->count; i++)
        if (is_candidate(folder, listing->files[i].path))
            return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s is " ONLY_COMPANIONS,
                        listing->files[i].path);
    return FAIL(err, GANDER_ERROR_NOT_FOUND,
                "it has no safetensors, GGUF or PyTorch weights; check the name");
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
    const Filter any = {folder, allowed_words(listing, folder, tag)};
    if (search(listing, &any, out) == 0)
        return fail_without_model(listing, folder, err);
    Filter filter = any;
    size_t count = tag ? search_tag(listing, &filter, tag, out) : 0;
    if (tag && count == 0)
        return fail_with_choices(listing, &any, "no GGUF file has that tag", err);
    for (size_t i = 0; count == 0 && i < COUNT_OF(PREFERRED_TAGS); i++)
        count = search_tag(listing, &filter, PREFERRED_TAGS[i], out);
    if (count == 0) {
        filter = any;
        count = search(listing, &filter, out);
    }
    return count == 1 ? GANDER_OK
                      : fail_with_choices(listing, &filter, "several models fit the name", err);
}
