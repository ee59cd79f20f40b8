/* The input is a precompiled character map. It normalises its own bytes. */
#include "fuzz.h"

#include "text/character_map.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text map = {(const char *)data, size};
    if (!succeeds(character_map_check(map, &why)))
        return 0;
    TextBuffer out = {0};
    for (Text rest = map; rest.length; out.length = 0) {
        size_t used = character_map_apply(map, rest, &out);
        REQUIRE(used > 0 && used <= rest.length && out.length <= size);
        rest = text_from(rest, used);
    }
    free(out.bytes);
    return 0;
}
