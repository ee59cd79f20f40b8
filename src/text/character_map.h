/* SentencePiece's precompiled normaliser: a table from runs of bytes to their replacements. */
#ifndef TEXT_CHARACTER_MAP_H
#define TEXT_CHARACTER_MAP_H

#include "text/stage.h"

/* `map` is as files hold it, and must pass this check before it is used. */
gander_status character_map_check(Text map, gander_error *err);

/* Appends what becomes of the start of `text`, which is not empty: the replacement of the longest
 * key there, or else its first character. Returns how many bytes that used up. */
size_t character_map_apply(Text map, Text text, TextBuffer *out);

#endif
