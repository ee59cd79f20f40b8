/* In place of libFuzzer, for any compiler: gives the target each file that is named. */
#include "fuzz.h"

#include <sys/stat.h>

int main(int argc, char **argv)
{
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        fprintf(stderr, "%s\n", argv[i]);
        struct stat status;
        FILE *file = fopen(argv[i], "rb");
        REQUIRE(file && fstat(fileno(file), &status) == 0);
        size_t size = status.st_size;
        uint8_t *bytes = malloc(size); /* No larger, so that a sanitizer sees where they end. */
        REQUIRE(bytes && fread(bytes, 1, size, file) == size && fclose(file) == 0);
        LLVMFuzzerTestOneInput(bytes, size);
        free(bytes);
    }
    return 0;
}
