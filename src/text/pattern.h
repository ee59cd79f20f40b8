/* Regular expressions as tokenizer files write them, run by PCRE2 over text that may be broken. */
#ifndef TEXT_PATTERN_H
#define TEXT_PATTERN_H

#include "text/stage.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef pcre2_code Pattern; /* Released with pcre2_code_free(). */

/* `source` is in the dialect of Oniguruma, which the `tokenizers` package uses, or with
 * `is_literal` it is plain text. */
gander_status pattern_compile(Text source, bool is_literal, Pattern **out, gander_error *err);

/* Walks over the matches in a text. Zeroed, it is ready to start; it may start many times. */
typedef struct Search {
    const Pattern *pattern;
    Text text;
    size_t run_start, run_end; /* The stretch of valid UTF-8 that is being searched. */
    size_t at;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} Search;

typedef struct Match {
    size_t start, end;
    bool found;
} Match;

gander_status search_start(Search *search, const Pattern *pattern, Text text, gander_error *err);

/* No match holds a byte that is not UTF-8. Past the last match, it gives the empty range at the
 * end of the text. */
gander_status search_next(Search *search, Match *out, gander_error *err);
void search_free(Search *search);

#endif
