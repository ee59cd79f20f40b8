/* The ways in which tokenizer files write a token's bytes as printable text. Each function that
 * takes `out` appends the bytes to it; after false, it may hold some of them. */
#ifndef TEXT_SPELLING_H
#define TEXT_SPELLING_H

#include "text/stage.h"

#define SPACE_MARK "\xe2\x96\x81" /* U+2581, which SentencePiece writes for a space. */

/* GPT-2's alphabet of one printable character for each byte. False for any other character. */
bool spelling_read_byte_level(Text spelling, TextBuffer *out);

/* A SentencePiece piece, with its marks as spaces. */
void spelling_read_piece(Text spelling, TextBuffer *out);

/* The byte that a piece such as "<0x0A>" stands for, or -1. */
int spelling_read_byte_piece(Text spelling);

/* What lies between the quotes of a Python literal. "\x80" is one byte if `is_bytes`, and
 * otherwise the two of U+0080. False for an escape that Python does not write. */
bool spelling_read_python(Text spelling, bool is_bytes, TextBuffer *out);

/* Whether converters made this name up, to fill the model's row `id`. */
bool spelling_is_padding(Text spelling, int64_t id);

/* The other way: these append a spelling that the functions above read. */
void spelling_write_byte_level(Text bytes, TextBuffer *out);
void spelling_write_python(Text bytes, TextBuffer *out); /* In ASCII, as for `is_bytes`. */
void spelling_write_padding(int32_t id, TextBuffer *out);

#endif
