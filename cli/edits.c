/* --edit: zeroing, scaling and adding to what a hook point holds. */
#include "cli.h"

#include <math.h>
#include <string.h>

/* A vector comes from a NumPy file, or from a text of numbers such as a JSON list. */

#define NPY_MAGIC "\x93NUMPY"

static size_t little_endian(const char *bytes, size_t size)
{
    size_t value = 0;
    while (size--)
        value = value << 8 | (unsigned char)bytes[size];
    return value;
}

static float half_value(size_t bits)
{
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size = exponent == 31 ? INFINITY
                 : exponent     ? ldexpf((float)(1024 + fraction), exponent - 25)
                                : ldexpf((float)fraction, -24);
    return bits >> 15 ? -size : size;
}

static float npy_value(const char *bytes, size_t size)
{
    float single;
    double wide;
    if (size == sizeof single)
        return *(float *)memcpy(&single, bytes, size);
    if (size == sizeof wide)
        return (float)*(double *)memcpy(&wide, bytes, size);
    return half_value(little_endian(bytes, size));
}

/* The product of a tuple like "(16, 128)". */
static double npy_count(const char *header)
{
    const char *at = strstr(header, "'shape': (");
    double count = 1, length;
    for (at = at ? strchr(at, '(') : NULL; at && parse_number(at + 1, &at, &length);)
        count *= length;
    return at ? count : -1;
}

static int read_npy(Arena *arena, const char *path, Prompt *file, Vector *out)
{
    enum { VERSION_AT = 6, LENGTH_AT = 8 };
    size_t start = LENGTH_AT + (file->length > LENGTH_AT && file->text[VERSION_AT] > 1 ? 4 : 2);
    size_t data =
        start +
        (start <= file->length ? little_endian(file->text + LENGTH_AT, start - LENGTH_AT) : 0);
    if (data > file->length || data == start)
        return failure("%s ends within its header; save it again", path);
    file->text[data - 1] = '\0'; /* In place of its newline. */
    const char *header = file->text + start;
    size_t size = strstr(header, "'<f2'") ? 2 : strstr(header, "'<f4'") ? 4 : 8;
    if ((size == 8 && !strstr(header, "'<f8'")) || strstr(header, "'fortran_order': True"))
        return failure("%s is no C-ordered array of float16, float32 or float64; save "
                       "np.ascontiguousarray(x, np.float32)",
                       path);
    out->count = (file->length - data) / size;
    if (npy_count(header) != (double)out->count)
        return failure("%s is not as long as its shape says; save it again", path);
    if (!(out->values = arena_alloc(arena, out->count + 1, sizeof *out->values)))
        return out_of_memory();
    for (size_t i = 0; i < out->count; i++)
        out->values[i] = npy_value(file->text + data + i * size, size);
    return 0;
}

static int read_numbers(Arena *arena, const char *path, const Prompt *file, Vector *out)
{
    static const char separators[] = ", []\t\r\n";
    Text numbers = utf8_skip_mark((Text){file->text, file->length});
    gander_error err;
    if (utf8_check(numbers, path, &err))
        return failure("%s, or as a .npy file", err.message);
    const char *at = numbers.bytes;
    if (!(out->values = arena_alloc(arena, numbers.length / 2 + 1, sizeof *out->values)))
        return out_of_memory();
    for (double value; *(at += strspn(at, separators)); out->values[out->count++] = (float)value)
        if (!parse_number(at, &at, &value) || (*at && !strspn(at, separators)))
            return failure("%s is neither a .npy file nor a list of numbers: see its item %zu",
                           path, out->count + 1);
    return 0;
}

static int vector_read(const Arguments *a, const char *path, Vector *out)
{
    Prompt file;
    CHECK(read_file(a, path, &file));
    bool is_npy = text_starts_with((Text){file.text, file.length}, text_of(NPY_MAGIC));
    CHECK(is_npy ? read_npy(a->arena, path, &file, out) : read_numbers(a->arena, path, &file, out));
    for (size_t i = 0; i < out->count; i++)
        if (!isfinite(out->values[i]))
            return failure("item %zu of %s is not a finite F32 number", i + 1, path);
    return out->count ? 0 : failure("%s holds no numbers", path);
}

/* ---- The edits ---- */

static bool read_factor(const char **text, const char *prefix, float *out)
{
    const char *at = *text;
    double value;
    if (!skip_prefix(&at, prefix) || !parse_number(at, &at, &value) || !isfinite((float)value))
        return false;
    *out = (float)value;
    *text = at;
    return true;
}

static int read_edit(const Arguments *a, const char *text, Edit *edit)
{
    *edit = (Edit){text, .scale = 1, .times = 1};
    const char *rest;
    CHECK(selection_parse(a, text, &edit->selection, &rest));
    if (strcmp(rest, ":zero") == 0) {
        edit->scale = 0;
        return 0;
    }
    if (read_factor(&rest, ":scale=", &edit->scale) && !*rest)
        return 0;
    read_factor(&rest, ":times=", &edit->times);
    if (skip_prefix(&rest, ":add=") && *rest)
        return check_input_spared(a, rest, "--edit") ? EXIT_FAILED
                                                     : vector_read(a, rest, &edit->vector);
    return usage_error(a->command, "an --edit ends in :zero, :scale=X or :add=FILE, unlike \"%s\"",
                       text);
}

int edits_read(const Arguments *a, Sequence *s)
{
    if (a->edits.count && !(s->edits = arena_alloc(a->arena, a->edits.count, sizeof *s->edits)))
        return out_of_memory();
    for (; s->n_edits < a->edits.count; s->n_edits++)
        CHECK(read_edit(a, a->edits.items[s->n_edits], &s->edits[s->n_edits]));
    return 0;
}

/* For one token: how many heads are chosen, and how many values each has. */
typedef struct Sizes {
    size_t heads, head;
} Sizes;

static Sizes sizes_of(const gander_point *point, const gander_tensor *tensor)
{
    Sizes sizes = {point->has_heads ? tensor->shape[!point->heads_first] : 1, 1};
    for (size_t i = 1 + point->has_heads; i < tensor->rank; i++)
        sizes.head *= tensor->shape[i];
    return sizes;
}

static bool apply(void *user, const gander_activation *seen)
{
    const Edit *edit = user;
    const gander_point *point = gander_hook_point(edit->model, seen->point);
    Sizes sizes = sizes_of(point, &seen->tensor);
    float *x = seen->tensor.data;
    for (size_t cell = 0; cell < seen->n_tokens * sizes.heads; cell++) {
        size_t head = point->heads_first ? cell / seen->n_tokens : cell % sizes.heads;
        size_t start = edit->vector.count > sizes.head ? head * sizes.head : 0;
        for (size_t i = 0; i < sizes.head; i++, x++) {
            if (point->over_keys && *x == -INFINITY)
                continue; /* The causal mask stays. */
            *x = edit->scale == 0 ? 0 : *x * edit->scale;
            if (edit->vector.count)
                *x += edit->times * edit->vector.values[start + i];
        }
    }
    return true;
}

static int check_target(const Edit *edit, const gander_tensor *tensor)
{
    size_t index, count = edit->vector.count;
    CHECK_CALL(gander_hook_find, edit->model, tensor->name, &index);
    const gander_point *point = gander_hook_point(edit->model, index);
    Sizes sizes = sizes_of(point, tensor);
    if (!point->writable)
        return failure("%s is read-only; edit what it is computed from", tensor->name);
    if (tensor->element != GANDER_F32)
        return failure("%s holds experts' numbers; edit the router's logits or scores",
                       tensor->name);
    if (count && point->over_keys)
        return failure("%s grows with the sequence, so no vector fits it", tensor->name);
    if (count && count != sizes.head && count != sizes.heads * sizes.head)
        return failure("the vector of --edit %s has %zu numbers, but %s has %zu for each token%s",
                       edit->text, count, tensor->name, sizes.heads * sizes.head,
                       sizes.heads > 1 ? "; give those, or one head's" : "");
    return 0;
}

/* A recording of no tokens tells what a selection chooses, and in what shapes. */
static int check_targets(gander_runner *runner, const Edit *edit)
{
    gander_recording_options options = {sizeof options, &edit->selection, 1};
    gander_recording *empty;
    CHECK_CALL(gander_recording_create, runner, &options, &empty);
    int status = 0;
    for (size_t i = 0; !status && gander_recording_tensor(empty, i); i++)
        status = check_target(edit, gander_recording_tensor(empty, i));
    gander_recording_free(empty);
    return status;
}

int edits_attach(Sequence *s)
{
    for (Edit *edit = s->edits; s->edits && edit < s->edits + s->n_edits; edit++) {
        bool in_tower = names_tower(edit->selection.pattern);
        if (in_tower)
            CHECK(tower_open(s, edit->selection.pattern));
        gander_runner *runner = in_tower ? s->tower_runner : s->runner;
        edit->model = in_tower ? s->tower : s->model;
        CHECK(check_targets(runner, edit));
        gander_hook_options options = {sizeof options, &edit->selection, apply, edit};
        CHECK_CALL(gander_hook_attach, runner, &options, NULL);
    }
    return 0;
}
