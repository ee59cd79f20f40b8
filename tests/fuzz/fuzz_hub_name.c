/* The input is a model's name. No part of one that is accepted may lead out of the cache. */
#include "fuzz.h"

#include "hub/name.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    HubName name;
    if (text && succeeds(hub_name_parse(text, "http://mirror:8080", &name, &why))) {
        REQUIRE(path_stays_inside(name.owner) && path_stays_inside(name.model));
        REQUIRE(path_stays_inside(name.revision));
        REQUIRE(!name.file || (!name.tag && path_stays_inside(name.file)));
    }
    free(text);
    return 0;
}
