/* Reading little-endian fields without leaving a buffer. An overrun is sticky and reads as zeros,
 * so a parser checks once after a group of fields. */
#ifndef FORMAT_CURSOR_H
#define FORMAT_CURSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Cursor {
    const uint8_t *at;
    size_t left;
    bool overrun;
} Cursor;

/* NULL after an overrun. */
static inline const uint8_t *cursor_bytes(Cursor *cursor, uint64_t size)
{
    cursor->overrun |= size > cursor->left;
    if (cursor->overrun)
        return NULL;
    const uint8_t *bytes = cursor->at;
    cursor->at += size;
    cursor->left -= size;
    return bytes;
}

/* A cursor over the next `size` bytes, which `cursor` passes. */
static inline Cursor cursor_part(Cursor *cursor, size_t size)
{
    const uint8_t *bytes = cursor_bytes(cursor, size);
    return (Cursor){bytes, bytes ? size : 0, !bytes};
}

/* `width` is 0 to 8 bytes. */
static inline uint64_t cursor_unsigned(Cursor *cursor, size_t width)
{
    const uint8_t *bytes = cursor_bytes(cursor, width);
    uint64_t value = 0;
    for (size_t i = 0; bytes && i < width; i++)
        value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

static inline int64_t cursor_signed(Cursor *cursor, size_t width)
{
    uint64_t sign = width ? UINT64_C(1) << (8 * width - 1) : 0;
    return (int64_t)((cursor_unsigned(cursor, width) ^ sign) - sign);
}

#endif
