/* Base64, with its padding and without line breaks. libcrypto has it too, but not every build links
 * that. */
#ifndef BASE_BASE64_H
#define BASE_BASE64_H

#include "base/buffer.h"

void base64_write(TextBuffer *out, const void *bytes, size_t size);

/* Appends the bytes that `text` stands for. Returns false if it is not base64. */
bool base64_read(Text text, TextBuffer *out);

/* The same, but it skips white space and needs no padding, as browsers do in a data URL. */
bool base64_read_forgiving(Text text, TextBuffer *out);

#endif
