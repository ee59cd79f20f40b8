/* What keeps a template in bounds: counts of its steps, depth and memory. */
#include "jinja/value.h"

#include <stdarg.h>
#include <stdio.h>

enum { BYTES_PER_STEP = 16, BASE_MEMORY = 64 << 20, MEMORY_PER_OUTPUT_BYTE = 12 };

Value render_fail(Render *r, const char *format, ...)
{
    if (r->status)
        return UNDEFINED;
    char cause[sizeof r->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    r->status = r->line ? FAIL(r->err, GANDER_ERROR_ARGUMENT, "line %zu: %s", r->line, cause)
                        : FAIL(r->err, GANDER_ERROR_ARGUMENT, "%s", cause);
    return UNDEFINED;
}

bool render_spend(Render *r, size_t steps)
{
    if (steps > r->limits.steps - r->steps)
        render_fail(r, "the template takes more than %zu steps; does it loop without end?",
                    r->limits.steps);
    else
        r->steps += steps;
    return !r->status;
}

bool render_scan(Render *r, Text text)
{
    return render_spend(r, 1 + text.length / BYTES_PER_STEP);
}

bool render_descend(Render *r)
{
    if (r->depth == r->limits.depth)
        render_fail(r, "the template nests more than %zu deep; does it recurse without end?",
                    r->limits.depth);
    if (!render_spend(r, 1))
        return false;
    r->depth++;
    return true;
}

void *render_alloc(Render *r, size_t count, size_t size)
{
    size_t most = BASE_MEMORY + MEMORY_PER_OUTPUT_BYTE * r->limits.output;
    if (count > (most - r->memory) / size)
        render_fail(r, "the template needs more than %zu MiB; does it loop without end?",
                    most >> 20);
    if (r->status)
        return NULL;
    r->memory += count * size;
    void *memory = arena_alloc(&r->arena, count, size);
    if (!memory)
        r->status = FAIL_MEMORY(r->err);
    return memory;
}
