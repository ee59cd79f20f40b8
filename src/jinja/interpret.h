/* Walking a template's tree. */
#ifndef JINJA_INTERPRET_H
#define JINJA_INTERPRET_H

#include "jinja/builtins.h"
#include "jinja/syntax.h"

typedef enum Flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

Value jinja_evaluate(Render *r, Scope *scope, const Node *node);
Flow jinja_execute(Render *r, Scope *scope, const Node *first, Writer *out);
Value jinja_capture(Render *r, Scope *scope, const Node *first);

/* NULL after a failure. Macros keep the scope of their definition, so it lives in the arena. */
Scope *scope_create(Render *r, Scope *outer);

#endif
