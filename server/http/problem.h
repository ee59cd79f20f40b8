/* Why a request gets an error, and how each API says so. */
#ifndef SERVER_HTTP_PROBLEM_H
#define SERVER_HTTP_PROBLEM_H

#include "base/json_field.h"
#include "base/json_write.h"
#include "base/utf8.h"
#include "gander/base.h"

typedef enum Api { API_OPENAI, API_ANTHROPIC } Api;

typedef enum ProblemKind {
    PROBLEM_NONE,
    PROBLEM_INVALID,
    PROBLEM_UNSUPPORTED,
    PROBLEM_CONTEXT,
    PROBLEM_KEY,
    PROBLEM_FOREIGN,
    PROBLEM_NOT_FOUND,
    PROBLEM_NO_MODEL,
    PROBLEM_METHOD,
    PROBLEM_TOO_LARGE,
    PROBLEM_BUSY,
    PROBLEM_INTERNAL,
} ProblemKind;

/* A zeroed Problem is none. Only the first is kept, so that code can read a whole request and check
 * once. The request's Fields write to `error` directly. */
typedef struct Problem {
    gander_error error;
    ProblemKind kind; /* If it is not set, it follows from the error's status. */
} Problem;

static inline bool has_problem(const Problem *problem)
{
    return problem->error.status != GANDER_OK;
}

void refuse(Problem *problem, ProblemKind kind, const char *format, ...) PRINTF_LIKE(3);
void refuse_for(Problem *problem, const gander_error *err);
void refuse_for_memory(Problem *problem);

ProblemKind problem_kind(const Problem *problem);
int problem_status(const Problem *problem, Api api);
void problem_write(const Problem *problem, Api api, TextBuffer *out);

/* For the log. A message about a request may quote it, so of those this gives only the kind and the
 * field. */
void problem_summarize(const Problem *problem, char *out, size_t size);

/* Writes one object that clients of both APIs understand, for when the route is not known. */
void problem_write_for_all(const Problem *problem, TextBuffer *out);

#endif
