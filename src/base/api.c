/* The parts of gander/base.h that belong to no other file. */
#include "gander/base.h"

#include <stdlib.h>

const char *gander_version(void)
{
    return GANDER_VERSION;
}

void gander_free(void *memory)
{
    free(memory);
}
