/* The chat page, whose files the build turns into lists of bytes. */
#include "embedded.h"
#include "http/routes.h"

#include <event2/http.h>
#include <string.h>

/* Only the page's own files may run or load, and only DOMPurify can turn a string into markup. The
 * user's own images are shown as data URLs. */
#define POLICY                                                                        \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; " \
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "      \
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify"

static const char *type_of(const char *name)
{
    const char *ending = strrchr(name, '.');
    return strcmp(ending, ".html") == 0    ? "text/html; charset=utf-8"
           : strcmp(ending, ".css") == 0   ? "text/css; charset=utf-8"
           : strcmp(ending, ".js") == 0    ? "text/javascript; charset=utf-8"
           : strcmp(ending, ".woff2") == 0 ? "font/woff2"
                                           : "image/svg+xml";
}

void serve_page(Exchange *x)
{
    const char *name = *x->name ? x->name : "index.html";
    if (strncmp(name, "fonts/", strlen("fonts/")) == 0) /* Where KaTeX's style sheet looks. */
        name += strlen("fonts/");
    for (const EmbeddedFile *file = server_files; file->name; file++) {
        if (strcmp(name, file->name) != 0)
            continue;
        TextBuffer out = {0};
        text_buffer_add(&out, file->bytes, file->size);
        exchange_set_header(x, "Content-Security-Policy", POLICY);
        exchange_set_header(x, "Referrer-Policy", "same-origin");
        exchange_send(x, HTTP_OK, type_of(name), &out);
        return;
    }
    refuse(&x->problem, PROBLEM_NOT_FOUND, "the page has no file \"%.80s\"", name);
    exchange_refuse(x, &x->problem);
}
