/* `check_codec encode|decode TYPE_ID` passes standard input through one of the table's functions,
 * so that pytest can compare the result with another implementation's. */
#include "quant/quant.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_BLOCKS = 3 }; /* More than one, so that a wrong stride shows. */

int main(int argc, char **argv)
{
    const TypeInfo *type = argc == 3 ? type_info((uint32_t)strtoul(argv[2], NULL, 10)) : NULL;
    bool encode = type && strcmp(argv[1], "encode") == 0;
    if (!type || (encode ? !type->encode : !type->decode)) {
        fputs("usage: check_codec encode|decode TYPE_ID\n", stderr);
        return 2;
    }
    float values[MOST_BLOCKS * LARGEST_BLOCK];
    _Alignas(float) uint8_t bytes[1 + sizeof values];
    uint8_t *blocks = bytes + 1; /* Blocks need no alignment. */
    size_t value_bytes = type->block_values * sizeof *values, n;
    if (encode) {
        while ((n = fread(values, value_bytes, MOST_BLOCKS, stdin))) {
            type->encode(blocks, values, n * type->block_values);
            fwrite(blocks, type->block_bytes, n, stdout);
        }
    } else {
        while ((n = fread(blocks, type->block_bytes, MOST_BLOCKS, stdin))) {
            type->decode(values, blocks, n * type->block_values);
            fwrite(values, value_bytes, n, stdout);
        }
    }
    return ferror(stdin) || fflush(stdout);
}
