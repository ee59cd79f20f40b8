#include "check.h"

#include <stdarg.h>
#include <stdio.h>

void expect(Check *c, bool holds, const char *format, ...)
{
    c->passed += holds;
    c->failed += !holds;
    if (holds)
        return;
    printf("FAIL %s: ", c->isa->name);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

void *must_have(void *pointer)
{
    if (!pointer) {
        puts("FAIL: out of memory");
        exit(1);
    }
    return pointer;
}

float random_float(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (float)(*seed >> 40) * 0x1p-23f - 1;
}
