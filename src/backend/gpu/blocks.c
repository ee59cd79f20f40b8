/* A slot or a page on all of a model's devices. A team's members hold different layers, so only the
 * other team, or the host acting for the whole model, can make a mirror stale. */
#include "backend/gpu/members.h"

bool spread_attach(const Spread *spread, void *block)
{
    return (*block_mirrors(block) = mem_alloc(spread->n_gpus, sizeof(Mirror)));
}

void spread_detach(const Spread *spread, void *block)
{
    FOR_EACH_GPU (m, spread) {
        GpuBuffer *buffer = *block_mirrors(block) ? mirror_of(&m->holding, block)->buffer : NULL;
        if (!buffer)
            continue;
        pthread_mutex_lock(&m->gpu->lock);
        gpu_release(m->gpu, buffer);
        pthread_mutex_unlock(&m->gpu->lock);
    }
    free(*block_mirrors(block));
}

typedef gander_status MirrorAction(const Holding *h, BlockKind kind, void *block,
                                   gander_error *err);

static gander_status with_lock(const Member *m, MirrorAction *act, BlockKind kind, void *block,
                               gander_error *err)
{
    pthread_mutex_lock(&m->gpu->lock);
    gander_status status = act(&m->holding, kind, block, err);
    pthread_mutex_unlock(&m->gpu->lock);
    return status;
}

gander_status spread_reserve(const Spread *spread, bool prefills, BlockKind kind, void *block,
                             gander_error *err)
{
    TeamKind team = team_for(spread, prefills);
    FOR_EACH_GPU (m, spread)
        if (m->team == team && (kind == BLOCK_SLOT || m->holding.page_bytes))
            TRY(with_lock(m, mirror_reserve, kind, block, err));
    return GANDER_OK;
}

gander_status spread_fetch(const Spread *spread, BlockKind kind, void *block, gander_error *err)
{
    FOR_EACH_GPU (m, spread)
        TRY(with_lock(m, mirror_fetch, kind, block, err));
    return GANDER_OK;
}

gander_status spread_evict(const Spread *spread, BlockKind kind, void *block, gander_error *err)
{
    FOR_EACH_GPU (m, spread)
        TRY(with_lock(m, mirror_evict, kind, block, err));
    return GANDER_OK;
}

void spread_changed(const Spread *spread, void *block, bool to_zeros)
{
    FOR_EACH_GPU (m, spread)
        mirror_of(&m->holding, block)->freshness = to_zeros ? MIRROR_BLANK : MIRROR_STALE;
}

static gander_status hand_block(const Spread *spread, TeamKind to, BlockKind kind, void *block,
                                bool written, gander_error *err)
{
    FOR_EACH_GPU (m, spread) {
        if (m->team == to)
            continue;
        TRY(with_lock(m, mirror_fetch, kind, block, err));
        if (written)
            mirror_of(&m->holding, block)->freshness = MIRROR_STALE;
    }
    return GANDER_OK;
}

gander_status hand_over(const Spread *spread, TeamKind to, const Batch *batch, gander_error *err)
{
    const Span *spans = batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; spread->n_teams > 1 && span < spans + batch->n_spans; span++) {
        if (span->slot)
            TRY(hand_block(spread, to, BLOCK_SLOT, span->slot, true, err));
        size_t end = spread->has_pages && span->pages
                         ? divide_up(span->position + span->n_rows, PAGE_TOKENS)
                         : 0;
        for (size_t i = 0; i < end; i++)
            TRY(hand_block(spread, to, BLOCK_PAGE, span->pages[i],
                           i >= span->position / PAGE_TOKENS, err));
    }
    return GANDER_OK;
}

gander_status spread_fetch_logits(const Spread *spread, float *slot, float *logits,
                                  gander_error *err)
{
    gander_status status = GANDER_OK;
    FOR_EACH_GPU (m, spread) {
        const Holding *h = &m->holding;
        Mirror *mirror = mirror_of(h, slot);
        pthread_mutex_lock(&m->gpu->lock);
        if (mirror->has_logits) {
            status = gpu_read(m->gpu, logits, slot_address(h, slot) + h->end_float * sizeof *slot,
                              h->n_logits * sizeof *logits, err);
            mirror->has_logits = status != GANDER_OK;
        }
        pthread_mutex_unlock(&m->gpu->lock);
    }
    return status;
}

void spread_forget_logits(const Spread *spread, float *slot)
{
    FOR_EACH_GPU (m, spread)
        mirror_of(&m->holding, slot)->has_logits = false;
}

void draw_release(Draw *draw)
{
    if (!draw->buffer)
        return;
    pthread_mutex_lock(&draw->gpu->lock);
    gpu_release(draw->gpu, draw->buffer);
    pthread_mutex_unlock(&draw->gpu->lock);
    draw->buffer = NULL;
}
