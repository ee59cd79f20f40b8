#include "problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define INVALID "invalid_request_error"

static const struct {
    int status;
    const char *openai_type, *code, *anthropic_type;
} kinds[] = {
    [PROBLEM_INVALID] = {400, INVALID, NULL, INVALID},
    [PROBLEM_UNSUPPORTED] = {400, INVALID, "unsupported_parameter", INVALID},
    [PROBLEM_CONTEXT] = {400, INVALID, "context_length_exceeded", INVALID},
    [PROBLEM_KEY] = {401, INVALID, "invalid_api_key", "authentication_error"},
    [PROBLEM_FOREIGN] = {403, INVALID, "forbidden", "permission_error"},
    [PROBLEM_NOT_FOUND] = {404, INVALID, "not_found", "not_found_error"},
    [PROBLEM_NO_MODEL] = {404, INVALID, "model_not_found", "not_found_error"},
    [PROBLEM_METHOD] = {405, INVALID, "method_not_allowed", INVALID},
    [PROBLEM_TOO_LARGE] = {413, INVALID, "request_too_large", "request_too_large"},
    [PROBLEM_BUSY] = {503, "server_error", "overloaded", "overloaded_error"},
    [PROBLEM_INTERNAL] = {500, "server_error", "server_error", "api_error"},
};

void refuse(Problem *problem, ProblemKind kind, const char *format, ...)
{
    if (has_problem(problem))
        return;
    *problem = (Problem){{GANDER_ERROR_ARGUMENT}, kind};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem->error.message, sizeof problem->error.message, format, arguments);
    va_end(arguments);
}

ProblemKind problem_kind(const Problem *problem)
{
    if (problem->kind)
        return problem->kind;
    switch (problem->error.status) {
    case GANDER_ERROR_ARGUMENT:
    case GANDER_ERROR_FORMAT:
    case GANDER_ERROR_NOT_FOUND:
        return PROBLEM_INVALID;
    case GANDER_ERROR_UNSUPPORTED:
        return PROBLEM_UNSUPPORTED;
    case GANDER_ERROR_CONTEXT:
        return PROBLEM_CONTEXT;
    case GANDER_ERROR_BUSY:
        return PROBLEM_BUSY;
    default:
        return PROBLEM_INTERNAL;
    }
}

void refuse_for(Problem *problem, const gander_error *err)
{
    if (!has_problem(problem))
        problem->error = *err;
}

void refuse_for_memory(Problem *problem)
{
    refuse(problem, PROBLEM_INTERNAL, "the server is out of memory");
}

int problem_status(const Problem *problem, Api api)
{
    enum { ANTHROPIC_OVERLOADED = 529 };
    ProblemKind kind = problem_kind(problem);
    return kind == PROBLEM_BUSY && api == API_ANTHROPIC ? ANTHROPIC_OVERLOADED : kinds[kind].status;
}

/* A message about a field begins with the field's path in quotes. */
static Text field_of(const Problem *problem)
{
    const char *message = problem->error.message;
    return *message == '"' ? (Text){message + 1, strcspn(message + 1, "\"")} : (Text){0};
}

void problem_summarize(const Problem *problem, char *out, size_t size)
{
    ProblemKind kind = problem_kind(problem);
    const char *code = kinds[kind].code ? kinds[kind].code : "invalid_request";
    Text field = field_of(problem);
    bool is_path = field.length &&
                   strspn(field.bytes, "abcdefghijklmnopqrstuvwxyz0123456789_.[]") == field.length;
    if (kind == PROBLEM_INTERNAL || kind == PROBLEM_BUSY)
        snprintf(out, size, " error=%s: %s", code, problem->error.message);
    else if (is_path)
        snprintf(out, size, " error=%s field=%.*s", code, SPAN(field));
    else
        snprintf(out, size, " error=%s", code);
}

void problem_write(const Problem *problem, Api api, TextBuffer *out)
{
    ProblemKind kind = problem_kind(problem);
    const char *message = problem->error.message;
    Text param = field_of(problem);
    if (api == API_ANTHROPIC)
        json_printf(out, "{'type':'error','error':{'type':%s,'message':%s}}",
                    kinds[kind].anthropic_type, message);
    else
        json_printf(out, "{'error':{'message':%s,'type':%s,'param':%.*s,'code':%s}}", message,
                    kinds[kind].openai_type, SPAN(param), kinds[kind].code);
}

void problem_write_for_all(const Problem *problem, TextBuffer *out)
{
    ProblemKind kind = problem_kind(problem);
    json_printf(out, "{'type':'error','error':{'message':%s,'type':%s,'param':null,'code':%s}}",
                problem->error.message, kinds[kind].anthropic_type, kinds[kind].code);
}
