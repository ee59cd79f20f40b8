/* Lists are recorded once for each shape of step, and then only replayed. */
#include "backend/gpu/program.h"

enum {
    MOST_FOR_REPLIES = 320,   /* Every batch size of a busy server. */
    MOST_FOR_PROMPTS = 32,    /* Their shapes come back less often. */
    DOUBLES_UP_TO = 64 << 20, /* Growing discards every list, so small memory grows boldly. */
};

static void free_recording(Gpu *gpu, Recording *r)
{
    for (size_t i = 0; i < r->n_legs; i++)
        gpu_forget(gpu, &r->legs[i].commands);
    for (size_t i = 0; i < r->n_own; i++)
        gpu_release(gpu, r->own[i]);
    free((void *)r->own);
    free(r->legs);
    free(r);
}

void drop_recordings(GpuProgram *program)
{
    for (Recording *r; (r = program->recordings);) {
        program->recordings = r->next;
        free_recording(program->gpu, r);
    }
}

static uint64_t grown(const Gpu *gpu, uint64_t bytes)
{
    uint64_t roomy = bytes + min_size(bytes, DOUBLES_UP_TO);
    return roomy <= gpu->info.largest_allocation ? roomy : bytes;
}

static gander_status reserve_mailbox(GpuProgram *program, uint64_t bytes, gander_error *err)
{
    if (bytes <= program->mailbox_bytes)
        return GANDER_OK;
    drop_recordings(program);
    gpu_release_host(program->gpu, &program->mailbox);
    program->mailbox_bytes = 0;
    TRY(gpu_allocate_host(program->gpu, grown(program->gpu, bytes), &program->mailbox, err));
    program->mailbox_bytes = grown(program->gpu, bytes);
    return GANDER_OK;
}

static gander_status reserve_arena(GpuProgram *program, uint64_t bytes, gander_error *err)
{
    if (program->arena && bytes <= program->arena->bytes)
        return GANDER_OK;
    drop_recordings(program);
    gpu_release(program->gpu, program->arena);
    program->arena = NULL;
    if (gpu_allocate(program->gpu, grown(program->gpu, bytes), &program->arena, NULL) == GANDER_OK)
        return GANDER_OK;
    return gpu_allocate(program->gpu, bytes, &program->arena, err);
}

static gander_status place_separately(Lowering *l, Recording *r, gander_error *err)
{
    r->own = (GpuBuffer **)mem_alloc(l->n_buffers, sizeof(GpuBuffer *));
    if (!r->own)
        return FAIL_MEMORY(err);
    for (Buffer *buffer = l->buffers; buffer != END_OF(l->buffers, l->n_buffers); buffer++) {
        if (!buffer->first)
            continue;
        TRY(gpu_allocate(l->gpu, buffer->bytes, &r->own[r->n_own], err));
        buffer->address = r->own[r->n_own++]->address;
    }
    return GANDER_OK;
}

static gander_status place_in_arena(GpuProgram *program, Lowering *l, gander_error *err)
{
    uint64_t bytes;
    TRY(pack_buffers(l, &bytes, err));
    TRY(reserve_arena(program, bytes, err));
    for (size_t i = 0; i < l->n_buffers; i++)
        l->buffers[i].address += program->arena->address;
    return GANDER_OK;
}

static bool is_decoding(const StepShape *shape)
{
    return shape->longest[ROWS_ALL] == 1;
}

static gander_status record(GpuProgram *program, Lowering *l, Recording *r, gander_error *err)
{
    TRY(lower(l, err));
    TRY(reserve_mailbox(program, l->mailbox.bytes, err));
    TRY(l->gpu->separates ? place_separately(l, r, err) : place_in_arena(program, l, err));
    l->host = program->mailbox.address;
    l->placed = true;
    TRY(lower(l, err));
    r->shape = l->shape;
    r->mailbox = l->mailbox;
    r->tables = buffer_of(l, l->tables)->address;
    r->journal = buffer_of(l, l->journal)->address;
    r->logits = buffer_of(l, l->plan->logits)->address;
    r->legs = mem_alloc(l->n_cuts, sizeof *r->legs);
    if (!r->legs)
        return FAIL_MEMORY(err);
    for (size_t start = 0; r->n_legs < l->n_cuts; start = l->cuts[r->n_legs++].end) {
        const Cut *cut = &l->cuts[r->n_legs];
        Leg *leg = &r->legs[r->n_legs];
        *leg = (Leg){
            {.bytes_to_device = cut->bytes_to_device, cut->bytes_from_device, cut->largest_launch},
            cut->tap};
        if (cut->end > start)
            TRY(gpu_record(l->gpu, l->launches + start, cut->end - start, is_decoding(&l->shape),
                           &leg->commands, err));
    }
    return GANDER_OK;
}

static gander_status make_recording(GpuProgram *program, const StepShape *shape, Recording **out,
                                    gander_error *err)
{
    Recording *r = mem_alloc(1, sizeof *r);
    if (!r)
        return FAIL_MEMORY(err);
    Lowering l = {program->holding, program->gpu, program->plan,
                  program->turns ? program->turns->address : 0, *shape};
    gander_status status = record(program, &l, r, err);
    lowering_free(&l);
    if (status == GANDER_OK)
        *out = r;
    else
        free_recording(program->gpu, r);
    return status;
}

/* On its way, it drops the least recent of the shape's kind, if there are as many as may be. */
gander_status find_recording(GpuProgram *program, const StepShape *shape, gander_error *err)
{
    size_t room = is_decoding(shape) ? MOST_FOR_REPLIES : MOST_FOR_PROMPTS;
    Recording **link = &program->recordings, *found;
    while ((found = *link) && memcmp(&found->shape, shape, sizeof *shape) != 0) {
        if (room && is_decoding(&found->shape) == is_decoding(shape) && --room == 0) {
            *link = found->next;
            free_recording(program->gpu, found);
        } else {
            link = &found->next;
        }
    }
    if (found)
        *link = found->next;
    else
        TRY(make_recording(program, shape, &found, err));
    found->next = program->recordings;
    program->recordings = found;
    return GANDER_OK;
}
