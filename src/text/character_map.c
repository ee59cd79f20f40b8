/* A map is the size of a trie, that trie, and then the replacements, each ending in NUL. The trie
 * is a double array of 32-bit units: a node's child for a byte lies at the node's base XOR that
 * byte, and has the byte as its label. */
#include "text/character_map.h"

#include "base/utf8.h"

enum {
    UNIT_BYTES = 4,
    LARGEST_MAP = 16 << 20, /* NFKC takes 232 KiB. */
    LONGEST_KEY = 64,       /* A damaged trie may have cycles, which would take quadratic time. */
    ENDS_KEY = 1 << 8,
    HAS_FAR_BASE = 1 << 9,
};

#define IS_VALUE 0x80000000u /* Such a unit has no label, but the place of a replacement. */

static uint32_t unit_at(Text units, size_t index)
{
    uint32_t unit;
    memcpy(&unit, units.bytes + index * UNIT_BYTES, sizeof unit);
    return unit;
}

static size_t base_of(size_t index, uint32_t unit)
{
    return index ^ (size_t)(unit >> 10) << (unit & HAS_FAR_BASE ? 8 : 0);
}

gander_status character_map_check(Text map, gander_error *err)
{
    if (map.length > LARGEST_MAP)
        return FAIL_UNSUPPORTED(err, "a character map of over %d MiB", LARGEST_MAP >> 20);
    size_t trie_bytes = map.length < UNIT_BYTES ? 0 : unit_at(map, 0);
    if (!trie_bytes || trie_bytes % UNIT_BYTES || trie_bytes >= map.length - UNIT_BYTES ||
        map.bytes[map.length - 1])
        return FAIL_DAMAGED(err, "the character map (precompiled_charsmap) is cut short or broken");
    return GANDER_OK;
}

size_t character_map_apply(Text map, Text text, TextBuffer *out)
{
    Text units = text_slice(map, UNIT_BYTES, UNIT_BYTES + (size_t)unit_at(map, 0));
    Text replacements = text_from(map, UNIT_BYTES + units.length);
    size_t n_units = units.length / UNIT_BYTES, base = base_of(0, unit_at(units, 0));
    size_t matched = 0, place = 0;
    for (size_t i = 0; i < min_size(text.length, LONGEST_KEY) && text.bytes[i]; i++) {
        size_t child = base ^ (uint8_t)text.bytes[i];
        uint32_t unit = child < n_units ? unit_at(units, child) : IS_VALUE;
        if ((unit & (IS_VALUE | UINT8_MAX)) != (uint8_t)text.bytes[i])
            break;
        base = base_of(child, unit);
        if (unit & ENDS_KEY && base < n_units &&
            (unit_at(units, base) & ~IS_VALUE) < replacements.length) {
            place = unit_at(units, base) & ~IS_VALUE;
            matched = i + 1;
        }
    }
    Text first = text_slice(text, 0, utf8_first(text).length);
    text_buffer_append(out, matched ? text_of(replacements.bytes + place) : first);
    return matched ? matched : first.length;
}
