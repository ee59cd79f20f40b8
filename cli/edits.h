/* Choosing hook points on the command line, and editing them. */
#ifndef CLI_EDITS_H
#define CLI_EDITS_H

#include "cli.h"

/* selection.c. Reads PATTERN[:layers=…][:heads=…][:positions=…], and leaves *rest at what follows.
 * Even after a failure, the caller calls selection_free(). */
int selection_parse(const Arguments *arguments, const char *text, gander_selection *out,
                    const char **rest);
void selection_free(gander_selection *selection);
bool skip_prefix(const char **text, const char *prefix);

typedef struct Vector {
    float *values;
    size_t count;
} Vector;

/* edits.c. Each --edit makes a value into value * scale + vector * times. */
typedef struct Edit {
    const char *text;
    gander_selection selection;
    float scale, times;
    Vector vector;
    const gander_model *model;
} Edit;

/* Reads them before any long work. Even after a failure, the caller calls edits_free(). */
int edits_read(const Arguments *arguments, Sequence *sequence);
int edits_attach(const Sequence *sequence);
void edits_free(Sequence *sequence);

#endif
