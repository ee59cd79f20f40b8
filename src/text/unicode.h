/* Classes of characters, and the normal forms. */
#ifndef TEXT_UNICODE_H
#define TEXT_UNICODE_H

#include "base/buffer.h"
#include "base/utf8.h"

void utf8_append(TextBuffer *buffer, int32_t code);

/* What \s and \w match. */
bool unicode_is_space(int32_t code);
bool unicode_is_word(int32_t code);

/* Without the white space at one end. */
Text text_trim_start(Text text);
Text text_trim_end(Text text);

typedef enum NormalForm { FORM_NFC, FORM_NFD, FORM_NFKC, FORM_NFKD } NormalForm;

/* Appends `text` in a normal form. Bytes that are not UTF-8 stay as they are. */
gander_status unicode_normalize(Text text, NormalForm form, TextBuffer *out, gander_error *err);

#endif
