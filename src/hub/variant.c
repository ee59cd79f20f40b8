#include "hub/variant.h"

#include "base/file.h"
#include "format/companions.h"

#include <ctype.h>
#include <string.h>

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
    const Candidate *candidates;
    size_t count;
    Verdict verdict; /* The least that passes. */
    const char *tag; /* NULL for any model, in any format. */
    Fit fit;         /* The least that passes. */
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
        if (word + strlen(QUALIFIERS[i]) + 1 == tag && caseless_starts_with(word, QUALIFIERS[i]))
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
    for (const char *at = caseless_find(path, tag); at; at = caseless_find(at + 1, tag)) {
        bool starts = at == path || strchr("-./", at[-1]) || (at[-1] == '_' && names_type);
        if (!starts || !strchr("-./", at[length]))
            continue;
        bool exact = (at + length >= stem_end || at[length] == '/') && !follows_qualifier(path, at);
        fit = !exact ? FIT_LONGER : split ? FIT_SPLIT : FIT_EXACT;
    }
    return fit;
}

static bool is_weights_under(const char *folder, const char *path)
{
    return strncmp(path, folder, strlen(folder)) == 0 &&
           (path_has_suffix(path, ".gguf") || path_has_suffix(path, ".pth") ||
            path_has_suffix(path, ".safetensors") || path_has_suffix(path, ".st"));
}

/* The files of weights under `folder`. A split one goes by its first part. Returns how many. */
static size_t gather(const Listing *listing, const char *folder, Candidate *out)
{
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const RepoFile *file = &listing->files[i];
        PartName part;
        if (!is_weights_under(folder, file->path))
            continue;
        if (!part_name_parse(file->path, &part) || part.number == 1)
            out[count++] = (Candidate){file->path, file->size};
        else if (count && strncmp(out[count - 1].path, file->path, (size_t)part.stem_length) == 0)
            out[count - 1].size += file->size;
    }
    return count;
}

static bool passes(const Filter *filter, const Candidate *c)
{
    return c->verdict >= filter->verdict &&
           (!filter->tag ||
            (path_has_suffix(c->path, ".gguf") && fit_of(c->path, filter->tag) >= filter->fit));
}

/* Counts the models that pass, and gives the last. */
static size_t search(const Filter *filter, const char **last)
{
    size_t count = 0;
    for (size_t i = 0; i < filter->count; i++)
        if (passes(filter, &filter->candidates[i])) {
            *last = filter->candidates[i].path;
            count++;
        }
    return count;
}

/* The same for the models that fit `tag` best. It leaves `filter` passing just those. */
static size_t search_tag(Filter *filter, const char *tag, const char **last)
{
    filter->tag = tag;
    for (filter->fit = FIT_EXACT;; filter->fit--) {
        size_t count = search(filter, last);
        if (count > 0 || filter->fit == FIT_LONGER)
            return count;
    }
}

static gander_status fail_with_choices(const Filter *filter, const char *cause, gander_error *err)
{
    char choices[600] = "", more[48] = "";
    size_t length = 0, left_out = 0;
    for (size_t i = 0; i < filter->count; i++) {
        const char *path = filter->candidates[i].path;
        if (!passes(filter, &filter->candidates[i]))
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

static gander_status pick(const Filter *any, const char *tag, const char **out, gander_error *err)
{
    if (any->count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "it has no safetensors, GGUF or PyTorch weights; check the name");
    if (search(any, out) == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s is " ONLY_COMPANIONS, any->candidates->path);
    Filter filter = *any;
    size_t count = tag ? search_tag(&filter, tag, out) : 0;
    if (tag && count == 0) {
        filter.verdict = VERDICT_DOUBTFUL;
        count = search_tag(&filter, tag, out);
    }
    if (tag && count == 0)
        return fail_with_choices(any, "no GGUF file has that tag", err);
    for (size_t i = 0; count == 0 && i < COUNT_OF(PREFERRED_TAGS); i++)
        count = search_tag(&filter, PREFERRED_TAGS[i], out);
    if (count == 0) {
        filter = *any;
        count = search(&filter, out);
    }
    return count == 1 ? GANDER_OK : fail_with_choices(&filter, "several models fit the name", err);
}

gander_status variant_pick(const Listing *listing, const char *folder, const char *tag,
                           RepoFile **out, gander_error *err)
{
    Candidate *candidates = mem_alloc(listing->count + 1, sizeof *candidates);
    if (!candidates)
        return FAIL_MEMORY(err);
    size_t count = gather(listing, folder, candidates);
    judge_candidates(candidates, count, tag);
    const char *path = NULL;
    gander_status status = pick(&(Filter){candidates, count, VERDICT_MODEL}, tag, &path, err);
    *out = status == GANDER_OK ? listing_find(listing, path) : NULL;
    free(candidates);
    return status;
}
