/* Files of weights, from no more than their headers. */
#include "fuzz.h"

Text with_zeros(Text start)
{
    static char bytes[2 * N_ZEROS];
    static size_t n_used;
    memset(bytes, 0, n_used);
    n_used = min_size(start.length, N_ZEROS);
    memcpy(bytes, start.bytes, n_used);
    return (Text){bytes, n_used + N_ZEROS};
}

void append_number(TextBuffer *out, uint64_t value, size_t width)
{
    text_buffer_append(out, (Text){(const char *)&value, width});
}

Text safetensors_file(Text header, Text data)
{
    TextBuffer start = {0};
    append_number(&start, header.length, sizeof(uint64_t));
    text_buffer_append(&start, header);
    text_buffer_append(&start, data);
    Text file = with_zeros(text_buffer_view(&start));
    free(start.bytes);
    return file;
}
