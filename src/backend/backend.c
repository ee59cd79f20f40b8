/* What all backends share: the options that choose one, the memory of programs and pages, and
 * journals. */
#include "backend/backend.h"
#include "base/machine.h"
#include "base/pool.h"
#include "base/text.h"
#include "gander/device.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* ---- Reading --device, --prefill-device and --split ---- */

static const Backend *host_backend(size_t index)
{
    static const Backend *const backends[] = {&cpu_backend, &ref_backend}; /* Best first. */
    return index < COUNT_OF(backends) ? backends[index] : NULL;
}

const char *gpu_kind(size_t index)
{
    static const char *const kinds[] = {"cuda", "vulkan"};
    return index < COUNT_OF(kinds) ? kinds[index] : NULL;
}

static bool spells(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncmp(text, word, length) == 0;
}

/* KIND or KIND:NUMBER. "auto" never chooses a GPU, since none has yet run these kernels. */
static bool read_name(const char *text, size_t length, DeviceName *name)
{
    enum { MOST_DIGITS = 4 };
    size_t kind = strcspn(text, ":,"), digits = kind < length ? length - kind - 1 : 0;
    if (kind < length &&
        (digits == 0 || digits > MOST_DIGITS || strspn(text + kind + 1, "0123456789") != digits))
        return false;
    *name = (DeviceName){.number = digits ? strtoul(text + kind + 1, NULL, 10) : 0};
    for (size_t i = 0; host_backend(i); i++)
        if (spells(text, kind, host_backend(i)->name) || (i == 0 && spells(text, length, "auto")))
            name->kind = host_backend(i)->name;
    for (size_t i = 0; gpu_kind(i); i++)
        if (spells(text, kind, gpu_kind(i)))
            *name = (DeviceName){gpu_kind(i), name->number, .is_gpu = true};
    return name->kind && (name->is_gpu || name->number == 0);
}

static gander_status read_list(const char *text, DeviceList *list, gander_error *err)
{
    *list = (DeviceList){0};
    for (const char *at = text;; at++) {
        size_t length = strcspn(at, ",");
        if (list->count == MAX_LISTED)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "\"%s\" is too many devices: the most is %d",
                        text, MAX_LISTED);
        if (!read_name(at, length, &list->names[list->count++]))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "no device \"%.*s\": `gander devices` lists those that there are",
                        (int)min_size(length, 200), at);
        if (!*(at += length))
            return GANDER_OK;
    }
}

/* Reads digits and a decimal point. strtod() would depend on the locale. */
static bool read_share(const char **at, double *share)
{
    double unit = 1;
    bool after_point = false, has_digit = false;
    for (*share = 0; **at && **at != ','; ++*at) {
        bool is_digit = **at >= '0' && **at <= '9';
        if (!is_digit && (**at != '.' || after_point))
            return false;
        unit /= is_digit && after_point ? 10 : 1;
        *share = !is_digit ? *share : *share * (after_point ? 1 : 10) + unit * (**at - '0');
        after_point |= !is_digit;
        has_digit |= is_digit;
    }
    return has_digit;
}

static gander_status read_split(const char *split, DeviceList *list, gander_error *err)
{
    const char *at = split;
    double total = 0;
    bool sound = true;
    for (size_t i = 0; sound && i < list->count; i++) {
        sound = (i == 0 || *at++ == ',') && read_share(&at, &list->names[i].share);
        total += list->names[i].share;
    }
    if (!sound || *at || !(total > 0) || !isfinite(total))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "--split is \"%s\", for %zu device%s; give each a number, 0 or more, as in "
                    "--device vulkan,cpu --split 3,1",
                    split, list->count, list->count == 1 ? "" : "s");
    list->has_shares = true;
    return GANDER_OK;
}

static bool are_same(const DeviceList *a, const DeviceList *b)
{
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = a->names[i].kind == b->names[i].kind && a->names[i].number == b->names[i].number;
    return same;
}

/* The CPU and `ref` lay out weights and pages differently, and host memory has one layout. */
static gander_status choose_host(DeviceList *decode, const DeviceList *prefill, gander_error *err)
{
    for (size_t i = 0; i < decode->count + prefill->count; i++) {
        const DeviceName *name =
            i < decode->count ? &decode->names[i] : &prefill->names[i - decode->count];
        for (size_t j = 0; host_backend(j); j++) {
            if (name->kind != host_backend(j)->name)
                continue;
            if (decode->host && decode->host != host_backend(j))
                return FAIL(err, GANDER_ERROR_ARGUMENT,
                            "%s and %s cannot share a model; choose one", decode->host->name,
                            name->kind);
            decode->host = host_backend(j);
        }
    }
    decode->host = decode->host ? decode->host : host_backend(0);
    return GANDER_OK;
}

gander_status read_device_lists(const gander_model_options *options, DeviceList *decode,
                                DeviceList *prefill, gander_error *err)
{
    TRY(read_list(options->device ? options->device : "auto", decode, err));
    *prefill = (DeviceList){0};
    if (options->prefill_device)
        TRY(read_list(options->prefill_device, prefill, err));
    if (are_same(decode, prefill))
        prefill->count = 0;
    if (options->split && prefill->count > 1)
        TRY(read_split(options->split, prefill, err));
    if (options->split && (decode->count > 1 || prefill->count <= 1))
        TRY(read_split(options->split, decode, err));
    return choose_host(decode, prefill, err);
}

/* ---- Devices and programs ---- */

const char *gander_device_name(size_t index)
{
    return host_backend(index) ? host_backend(index)->name : NULL;
}

const char *gander_device_description(size_t index)
{
    return host_backend(index) ? host_backend(index)->description : NULL;
}

size_t gander_usable_memory(void)
{
    return usable_memory();
}

size_t gander_default_threads(void)
{
    return usable_cores();
}

static const char *unless_auto(const char *name)
{
    return name && strcmp(name, "auto") != 0 ? name : NULL;
}

/* The CPU and the devices that ignore an instruction set refuse the same names. */
static gander_status check_isa(const char *isa, gander_error *err)
{
    char choices[128] = "auto";
    for (size_t i = 0; gander_cpu_isa(i); i++) {
        if (!isa || strcmp(isa, gander_cpu_isa(i)) == 0)
            return GANDER_OK;
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, ", %s", gander_cpu_isa(i));
    }
    return FAIL(err, GANDER_ERROR_ARGUMENT, "this CPU has no instruction set \"%s\": choose %s",
                isa, choices);
}

static gander_status choose_cache_type(const gander_model_options *options, DataType *type,
                                       gander_error *err)
{
    static const DataType choices[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    const char *name = unless_auto(options->cache_type);
    *type = options->precision == GANDER_PRECISION_EXACT ? TYPE_F32 : TYPE_F16;
    for (size_t i = 0; name && i < COUNT_OF(choices); i++)
        if (caseless_equals(name, type_info(*type = choices[i])->name))
            return GANDER_OK;
    if (name)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no cache type \"%s\": choose f32, f16 or q8_0",
                    name);
    return GANDER_OK;
}

gander_status device_open(const gander_model_options *options, bool only_prefills, Device *out,
                          gander_error *err)
{
    if (options->threads > MAX_THREADS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%zu threads is too many: the most is %d",
                    options->threads, MAX_THREADS);
    if ((unsigned)options->precision > GANDER_PRECISION_EXACT)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no precision %d: choose fast or exact",
                    (int)options->precision);
    if ((unsigned)options->mla > GANDER_MLA_AUTO)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no MLA mode %d: choose auto, latent or expanded",
                    (int)options->mla);
    TRY(check_isa(unless_auto(options->isa), err));
    DeviceList decode, prefill;
    TRY(read_device_lists(options, &decode, &prefill, err));
    *out = (Device){
        .backend = decode.host,
        .precision = options->precision,
        .mla = options->mla == GANDER_MLA_DEFAULT ? GANDER_MLA_LATENT : options->mla,
        .threads = options->threads ? options->threads : usable_cores(),
        .isa = unless_auto(options->isa),
        .only_prefills = only_prefills,
    };
    TRY(choose_cache_type(options, &out->cache_type, err));
    decode.host->open(out);
    return GANDER_OK;
}

size_t group_page_bytes(const Plan *plan, size_t group)
{
    size_t bytes = 0;
    for (size_t i = 0; i < plan->n_caches; i++)
        bytes += plan->caches[i].group == group ? plan->caches[i].bytes : 0;
    return bytes;
}

static size_t place_group(const Device *device, Plan *plan, size_t group)
{
    size_t end = 0;
    for (Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++) {
        if (cache->group != group)
            continue;
        cache->offset = end;
        cache->bytes = round_up(device->backend->cache_page_bytes(device, cache), CACHE_LINE);
        end += cache->bytes;
    }
    return end;
}

size_t device_place_caches(const Device *device, Plan *plan)
{
    size_t total = 0;
    for (size_t group = 0; group < plan->n_cache_groups; group++)
        total += place_group(device, plan, group);
    place_group(device, plan, SOURCE_GROUP);
    return total;
}

/* The token `back` places before one of all rows, or `otherwise` if the sequence has none. */
static int32_t earlier_token(const Batch *batch, size_t row, size_t back, int32_t otherwise)
{
    const Span *span = span_of(&batch->rows[ROWS_ALL], row);
    size_t in_span = row - span->first_row;
    if (back <= in_span)
        return batch->tokens[row - back];
    back -= in_span;
    return back <= span->n_earlier_tokens ? span->earlier_tokens[span->n_earlier_tokens - back]
                                          : otherwise;
}

size_t lookup_row(const Batch *batch, const Op *op, size_t row, size_t head)
{
    const NgramHash *hash = op->lookup.ngrams;
    row = op->rows == ROWS_ALL ? row : source_of_wanted(batch, row);
    if (!hash)
        return (size_t)batch->tokens[row];
    uint64_t mixed = (uint64_t)batch->tokens[row] * hash->multipliers[0];
    bool ended = false;
    for (size_t back = 1; back < 2 + head / hash->heads_per_order; back++) {
        int32_t token = ended ? hash->boundary : earlier_token(batch, row, back, hash->boundary);
        ended = token == hash->boundary;
        mixed ^= (uint64_t)token * hash->multipliers[back];
    }
    return hash->offsets[head] + mixed % hash->sizes[head];
}

size_t position_on_axis(const ImagePositions *images, size_t index, Axis axis)
{
    size_t saved = 0; /* How many more tokens than positions the earlier images have. */
    for (size_t i = 0; i < images->count && images->places[i].position <= index; i++) {
        const gander_image_place *image = &images->places[i];
        size_t within = index - image->position;
        if (index < place_end(image))
            return image->position - saved +
                   (axis == AXIS_HEIGHT  ? within / image->columns
                    : axis == AXIS_WIDTH ? within % image->columns
                                         : 0);
        saved += image->rows * image->columns - max_size(image->rows, image->columns);
    }
    return index - saved;
}

double rope_position(const AnglesOp *op, const Span *span, size_t position, Axis axis)
{
    const ImagePositions *images = &span->images;
    if (!images->count || position < op->lag)
        return (double)position - op->lag;
    return (double)position_on_axis(images, position - op->lag + images->dropped, axis) -
           (double)images->turned_back;
}

void row_angles(const Batch *batch, const Op *op, size_t row, float *out)
{
    const AnglesOp *angles = &op->angles;
    const Rows *rows = &batch->rows[op->rows];
    double positions[AXIS_COUNT];
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        positions[axis] = rope_position(angles, span_of(rows, row), position_of(rows, row), axis);
    size_t pairs = angles->frequencies->columns;
    for (size_t i = 0; i < pairs; i++) {
        double angle =
            positions[axis_of_pair(&angles->sections, i)] * vector_floats(angles->frequencies)[i];
        out[i] = (float)(angles->amplitude * cos(angle));
        out[pairs + i] = (float)(angles->amplitude * sin(angle));
    }
}

gander_status program_reserve(Program *program, const size_t rows[ROW_SET_COUNT], gander_error *err)
{
    for (size_t set = 0; set < ROW_SET_COUNT; set++) {
        size_t size;
        if (__builtin_mul_overflow(max_size(rows[set], 1), program->plan->arena_row_bytes[set],
                                   &size))
            return FAIL_MEMORY(err);
        if (size <= program->arena_sizes[set])
            continue;
        uint8_t *arena = pages_alloc(size);
        if (!arena)
            return FAIL(err, GANDER_ERROR_MEMORY,
                        "out of memory for a step of %zu tokens; try a smaller --chunk", rows[set]);
        pages_free(program->arenas[set], program->arena_sizes[set]);
        program->arenas[set] = arena;
        program->arena_sizes[set] = size;
    }
    return GANDER_OK;
}

void program_free(Program *program)
{
    if (!program)
        return;
    for (size_t set = 0; set < ROW_SET_COUNT; set++)
        pages_free(program->arenas[set], program->arena_sizes[set]);
    free(program->seconds);
    program->device->backend->release(program);
}

/* ---- Journals ---- */

void journal_record(const Program *program, const Op *op, RowOf *row_of)
{
    const Plan *plan = program->plan;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++)
        for (size_t t = 0; t < span->n_journaled; t++)
            FOR_EACH_INPUT (x, op)
                memcpy(span->journal + t * plan->journal_floats + journal_offset(plan, op, *x),
                       row_of(program, *x, span->first_row + t),
                       plan_width(plan, *x) * sizeof(float));
}

static void slide_window(const Replay *r, const Op *op)
{
    size_t width = plan_width(r->plan, op->inputs[0]), length = window_rows(r->plan, op);
    for (size_t i = 0, from = r->n_tokens; i < length; i++, from++) {
        const float *row =
            from < length ? r->before + op->slot.first + from * width
                          : r->journal + (from - length) * r->plan->journal_floats + op->journal;
        memcpy(r->slot + op->slot.first + i * width, row, width * sizeof *row);
    }
}

void journal_replay(const Replay *replay, Recur *recur, void *scratch)
{
    const Plan *plan = replay->plan;
    if (replay->slot != replay->before)
        memcpy(replay->slot, replay->before, plan->slot_floats * sizeof(float));
    for (const Op *op = plan->ops; replay->n_tokens && op < plan->ops + plan->n_ops; op++) {
        if (op_traits(op)->state == STATE_WINDOW)
            slide_window(replay, op);
        else if (op_traits(op)->state == STATE_MATRIX)
            recur(replay, op, scratch);
    }
}
