/* Why a request gets an error, and how each API says so. */
#ifndef SERVER_HTTP_PROBLEM_H
#define SERVER_HTTP_PROBLEM_H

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
    PROBLEM_METHOD,
    PROBLEM_TOO_LARGE,
    PROBLEM_BUSY,
    PROBLEM_INTERNAL,
} ProblemKind;

/* A zeroed Problem is none. It keeps the first that it is told of, so that code can read a whole
 * request and check once. */
typedef struct Problem {
    ProblemKind kind;
    const char *field; /* A literal, or NULL. */
    char message[sizeof(gander_error)];
} Problem;

void refuse(Problem *problem, ProblemKind kind, const char *field, const char *format, ...)
    PRINTF_LIKE(4);
void refuse_for(Problem *problem, const gander_error *err);
void refuse_for_memory(Problem *problem);

int problem_status(const Problem *problem, Api api);
void problem_write(const Problem *problem, Api api, TextBuffer *out);

/* In one object that clients of both APIs read, for when the route is not known. */
void problem_write_for_all(const Problem *problem, TextBuffer *out);

#endif
