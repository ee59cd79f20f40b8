/* `gander inspect` reduces a run to small grids of numbers, and a page's script draws those. */
#ifndef CLI_INSPECT_H
#define CLI_INSPECT_H

#include "cli.h"

typedef enum Cell { CELL_F32, CELL_BF16, CELL_I32, CELL_TOKEN } Cell;

/* docs/inspect.md lists the grids and their shapes. */
typedef struct Grid {
    const char *name;
    size_t layer;
    Cell cell;
    size_t rows, columns;
    void *data;
} Grid;

/* All grids are declared before any gets memory, so that too many are refused by their size. */
typedef struct Grids {
    Grid *items;
    size_t count;
} Grids;

/* What the page draws. An empty list means all. */
typedef struct Scope {
    size_t first, end;     /* A stretch of positions. */
    const int32_t *tokens; /* Its tokens, and then `n_later` more of the prompt. */
    size_t n_later;
    /* The positions that are drawn, each as a row of the grids. A folded image has only its last.
     */
    size_t *positions, n_tokens;
    gander_indices layers, heads;
    size_t map_stride; /* One layer in so many has its attention drawn. */
} Scope;

enum { MOST_PICTURES = 8 };

typedef struct Picture {
    const gander_image_info *image;
    size_t index, position; /* Among the prompt's images, and of its first token. */
    size_t width, height;
    uint8_t *pixels;
} Picture;

/* The last images that the drawn tokens can see. */
typedef struct Pictures {
    Picture items[MOST_PICTURES];
    size_t count;
    size_t n_keys;    /* The tokens of them all. */
    size_t first_row; /* That of the first drawn token that can see one. */
} Pictures;

/* A place where two runs differ. */
typedef struct Mismatch {
    const Grid *grid; /* NULL if there is no mismatch. */
    char name[64];    /* Of the hook point or the cache. */
    size_t position;
    int32_t token;
    double error;
} Mismatch;

typedef struct Comparison {
    Sequence reference;
    const char *name;
    double tolerance;
    size_t span;                    /* The positions in one column of a grid. */
    Mismatch departure, difference; /* The first beyond the tolerance, and the first at all. */
    struct Series *series;
    size_t n_series;
    size_t token_bytes; /* What all of them hold for one token. */
} Comparison;

typedef struct Inspection {
    const Arguments *arguments;
    Sequence sequence;
    size_t start; /* The position of the prompt's first token. */
    Scope scope;
    Pictures pictures;
    Grids grids;
    struct Probe *probes;
    size_t n_probes;
    Grid *lens; /* The first of its grids. */
    Comparison comparison;
} Inspection;

/* The first position that hooks see, and so the first that effective attention covers. */
static inline size_t first_observed(const Inspection *inspection)
{
    const Pictures *p = &inspection->pictures;
    return min_size(inspection->scope.first, p->count ? p->items[0].position : SIZE_MAX);
}

/* ---- scope.c ---- */

int scope_read(const Arguments *arguments, Scope *scope);
int scope_fit(Inspection *inspection);
size_t scope_row(const Scope *scope, size_t position); /* The first that is not before it. */

/* ---- pictures.c ---- */

int pictures_choose(Inspection *inspection);

/* ---- grids.c ---- */

Grid *grid_declare(Grids *grids, const char *name, size_t layer, Cell cell, size_t rows,
                   size_t columns);
size_t grid_bytes(const Grid *grid);
int grids_allocate(Arena *arena, Grids *grids);
int check_memory(double bytes, const char *purpose, const char *advice);

/* `part` follows "blocks.L.", or is the whole name with GANDER_NO_LAYER. */
const gander_point *find_point(const gander_model *model, size_t layer, const char *part);
size_t values_from_axis(const gander_tensor *tensor, size_t axis);
int read_point(gander_runner *runner, const gander_point *point, gander_selection selection,
               gander_hook hook, void *user);

int probes_declare(Inspection *inspection);
int probes_attach(Inspection *inspection);

void lens_declare(Inspection *inspection);
int lens_record(const Inspection *inspection, gander_recording **residuals);
int lens_compute(const Inspection *inspection, const gander_recording *residuals);

/* ---- comparison.c ---- */

int comparison_declare(Inspection *inspection);
int comparison_run(Inspection *inspection);
void comparison_print(const Comparison *c);

/* ---- page.c ---- */

int page_save(const Inspection *inspection);

#endif
