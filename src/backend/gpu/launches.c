/* The lowering's bookkeeping: launches, what they touch, and where buffers go. */
#include "backend/gpu/lower.h"

#include "plan/passes.h"

static GpuLaunch *append_launch(Lowering *l, GpuKernel kernel)
{
    l->out_of_memory |= !RESERVE(l->launches, l->launch_capacity, l->n_launches + 1);
    GpuLaunch *launch = l->out_of_memory ? &l->spare : &l->launches[l->n_launches++];
    memset(launch, 0, sizeof *launch);
    launch->kernel = kernel;
    return launch;
}

void end_launch(Lowering *l)
{
    if (!l->open)
        return;
    if (l->open->kernel == GPU_CHAIN)
        choose_slices(l);
    uint64_t bytes = l->gpu->driver->scratch_bytes(l->gpu->device, l->open);
    l->open->scratch = bytes ? writes(l, add_buffer(l, bytes)) : 0;
    l->list.largest_launch = max_size(l->list.largest_launch, l->open_work);
    l->work += l->open_work;
    l->open_work = 0;
    l->open = NULL;
}

GpuLaunch *begin_launch(Lowering *l, GpuKernel kernel)
{
    end_launch(l);
    uint64_t most = l->gpu->info.submit_work;
    if (most && l->work > most && l->shape.n_rows[ROWS_ALL] > GPU_GEMV_ROWS)
        end_list(l, NULL);
    if (!l->has_tables)
        add_copy(l, l->tables, 0, l->mailbox.tables_bytes, l->has_tables = true);
    return l->open = append_launch(l, kernel);
}

void end_list(Lowering *l, const Op *tap)
{
    end_launch(l);
    l->list.end = l->n_launches;
    l->list.tap = tap;
    l->out_of_memory |= !RESERVE(l->cuts, l->cut_capacity, l->n_cuts + 1);
    if (!l->out_of_memory)
        l->cuts[l->n_cuts++] = l->list;
    l->list = (Cut){0};
    l->work = 0;
}

void add_copy(Lowering *l, BufferId buffer, size_t mailbox_offset, uint64_t bytes, bool to_device)
{
    end_launch(l);
    if (bytes == 0)
        return;
    GpuAddress host = l->host + mailbox_offset;
    GpuLaunch *launch = append_launch(l, GPU_COPY);
    launch->copy = to_device ? (GpuCopy){writes(l, buffer), host, bytes}
                             : (GpuCopy){host, reads(l, buffer), bytes};
    touches(l, SPACE_MEMORY, host, bytes, !to_device);
    *(to_device ? &l->list.bytes_to_device : &l->list.bytes_from_device) += bytes;
}

BufferId add_buffer(Lowering *l, uint64_t bytes)
{
    l->out_of_memory |= !RESERVE(l->buffers, l->buffer_capacity, l->n_buffers + 1);
    if (l->out_of_memory)
        return NO_VALUE;
    Buffer *buffer = &l->buffers[l->n_buffers];
    *buffer = (Buffer){bytes, .address = l->placed ? buffer->address : GPU_ALIGNMENT};
    return (BufferId)l->n_buffers++;
}

Buffer *buffer_of(const Lowering *l, BufferId x)
{
    return &l->buffers[x < l->plan->n_values ? l->sources[x].same : x];
}

void touches(Lowering *l, Space space, uint64_t start, uint64_t count, bool changes)
{
    l->out_of_memory |= !RESERVE(l->accesses, l->access_capacity, l->n_accesses + 1);
    if (!l->out_of_memory)
        l->accesses[l->n_accesses++] =
            (Access){l->n_launches - 1, space, start, start + count, changes};
}

static GpuAddress use(Lowering *l, BufferId x, bool changes)
{
    if (x == NO_VALUE || l->out_of_memory)
        return 0;
    Buffer *buffer = buffer_of(l, x);
    buffer->first = buffer->first ? buffer->first : l->n_launches;
    buffer->last = l->n_launches;
    buffer->writer = changes ? l->n_launches : buffer->writer;
    touches(l, SPACE_MEMORY, buffer->address, buffer->bytes, changes);
    return buffer->address;
}

GpuAddress reads(Lowering *l, BufferId x)
{
    return use(l, x, false);
}

GpuAddress writes(Lowering *l, BufferId x)
{
    return use(l, x, true);
}

GpuAddress vector_address(const Lowering *l, const Weight *vector)
{
    return vector ? gpu_weight(l->gpu, vector)->pieces[0]->address : 0;
}

GpuRows rows_table(Lowering *l, RowSet set)
{
    GpuAddress tables = reads(l, l->tables);
    set = row_set(l, set);
    return (GpuRows){tables + l->mailbox.rows[set], tables + l->mailbox.spans[set],
                     (uint32_t)l->shape.n_rows[set], (uint32_t)l->shape.n_spans,
                     (uint32_t)l->shape.longest[set]};
}

static int earlier_first(const void *a, const void *b)
{
    const Buffer *x = *(Buffer *const *)a, *y = *(Buffer *const *)b;
    return x->first != y->first ? (x->first > y->first) - (x->first < y->first) : (x > y) - (x < y);
}

gander_status pack_buffers(Lowering *l, uint64_t *bytes, gander_error *err)
{
    Buffer **order = (Buffer **)mem_alloc(l->n_buffers, sizeof(Buffer *));
    Tenants arena = {mem_alloc(l->n_buffers, sizeof *arena.list)};
    bool has_room = order && arena.list;
    size_t n_used = 0;
    for (size_t i = 0; has_room && i < l->n_buffers; i++)
        if (l->buffers[i].first)
            order[n_used++] = &l->buffers[i];
    if (has_room)
        qsort((void *)order, n_used, sizeof(Buffer *), earlier_first);
    *bytes = 0;
    for (size_t i = 0; i < n_used; i++) {
        size_t size = round_up(order[i]->bytes, GPU_ALIGNMENT);
        order[i]->address = tenant_move_in(&arena, order[i]->first, size, order[i]->last);
        *bytes = max_size(*bytes, order[i]->address + size);
    }
    free((void *)order);
    free(arena.list);
    return has_room ? GANDER_OK : FAIL_MEMORY(err);
}
