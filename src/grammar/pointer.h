/* JSON Pointers in the form of URI fragments, such as "#/$defs/Pet". */
#ifndef GRAMMAR_POINTER_H
#define GRAMMAR_POINTER_H

#include "base/buffer.h"
#include "base/json.h"

/* *out is NULL if `pointer`, which begins with '#', leads nowhere. False when out of memory. */
bool pointer_follow(json_object *root, Text pointer, json_object **out);

/* Appends the steps from `root` to `wanted`, if it is within, for a message. */
bool pointer_find(json_object *root, const json_object *wanted, TextBuffer *path);

#endif
