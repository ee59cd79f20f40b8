/* A sequence's state: its memory, forking and rewinding it, shifting its context, and reading and
 * editing its tensors. state_file.c saves and loads it. */
#include "runtime/state.h"
#include "quant/half.h"
#include "runtime/source.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

/* ---- Pages and device memory ----
 *
 * A state shares its pages with its forks until one of them writes. A GPU may hold newer contents
 * than the host, which fetches them before it reads.
 *
 * A group with a sliding window keeps its place in the page table, so positions mean the same in
 * every cache. But it holds only the pages that a query or a rewind can still need. */

static void release_page(const Device *device, uint8_t *page)
{
    if (page && atomic_fetch_sub(&block_header(page)->holders, 1) == 1)
        block_free(device, page);
}

/* These two number all of a state's pages: those of its page table, and then its source's. */
static size_t n_held(const gander_state *state)
{
    return state->n_pages + state->source.n_pages;
}

static uint8_t **held(const gander_state *state, size_t i)
{
    return i < state->n_pages ? &state->pages[i] : &state->source.pages[i - state->n_pages];
}

static void state_release_pages(gander_state *state)
{
    source_release(state);
    while (state->n_pages)
        release_page(&state->model->device, state->pages[--state->n_pages]);
}

/* How many of the state's pages hold any of its first `n_cached` tokens. */
static size_t pages_before(const gander_state *state, size_t n_cached)
{
    return min_size(pages_for(&state->model->plan, n_cached), state->n_pages);
}

/* The group's sliding window, or 0. */
static size_t group_window(const gander_model *model, size_t group)
{
    for (size_t i = 0; model->info.window && i < model->plan.n_caches; i++)
        if (model->plan.caches[i].group == group)
            return sliding_window(model, &model->plan.caches[i]);
    return 0;
}

/* The first of a group's pages that holds `position` or a later one. */
static size_t page_index(const gander_state *state, size_t group, size_t position)
{
    return page_row(&state->model->plan, position) + group;
}

static size_t minus(size_t a, size_t b)
{
    return a > b ? a - b : 0;
}

/* Gives `fork` the pages of the first `n_cached` tokens. Returns false when out of memory. */
static bool state_share_pages(const gander_state *state, size_t n_cached, gander_state *fork)
{
    size_t n_pages = pages_before(state, n_cached);
    if (!RESERVE(fork->pages, fork->page_capacity, n_pages))
        return false;
    for (; fork->n_pages < n_pages; fork->n_pages++) {
        fork->pages[fork->n_pages] = state->pages[fork->n_pages];
        if (fork->pages[fork->n_pages])
            block_header(fork->pages[fork->n_pages])->holders++;
    }
    return source_share(state, fork);
}

size_t state_count_pages(const gander_state *state, int change)
{
    size_t bytes = 0;
    for (size_t i = 0; i < n_held(state); i++) {
        if (!*held(state, i))
            continue;
        BlockHeader *header = block_header(*held(state, i));
        size_t before = change ? atomic_fetch_add(&header->counters, change) : header->counters;
        size_t others = change < 0 ? before - 1 : before;
        bytes += others == 0 ? header->bytes : 0;
    }
    return bytes;
}

void state_visit_pages(const gander_state *state, uint64_t visit, uint64_t *own, uint64_t *cached)
{
    for (size_t i = 0; i < n_held(state); i++) {
        if (!*held(state, i))
            continue;
        BlockHeader *header = block_header(*held(state, i));
        if (visit && atomic_load_explicit(&header->visit, memory_order_relaxed) == visit)
            continue;
        atomic_store_explicit(&header->visit, visit, memory_order_relaxed);
        *(header->counters ? cached : own) += header->bytes;
    }
}

static gander_status unshare_page(gander_state *state, size_t index, gander_error *err)
{
    const Device *device = &state->model->device;
    const BlockHeader *header = *held(state, index) ? block_header(*held(state, index)) : NULL;
    if (!header || header->holders == 1)
        return GANDER_OK;
    TRY(block_fetch(device, *held(state, index), err));
    uint8_t *page = block_create(device, &state->model->plan, header->group);
    if (!page)
        return FAIL_MEMORY(err);
    memcpy(page, *held(state, index), header->bytes);
    block_changed(device, page, false);
    release_page(device, *held(state, index));
    *held(state, index) = page;
    return GANDER_OK;
}

gander_status state_unshare(gander_state *state, gander_error *err)
{
    for (size_t i = 0; i < n_held(state); i++)
        TRY(unshare_page(state, i, err));
    return GANDER_OK;
}

enum { DEFAULT_KEEP = 4 };

size_t state_kept(const gander_state *state)
{
    const gander_model *model = state->model;
    size_t wanted = state->keep           ? state->keep
                    : model->context_keep ? model->context_keep
                                          : DEFAULT_KEEP;
    size_t block = model->block_tokens, context = model->info.context;
    size_t most = min_size(context * 3 / 4, minus(context, block)) / block * block;
    return round_up(min_size(wanted, most), block);
}

uint64_t kv_bytes(const gander_model *model, size_t n_tokens)
{
    uint64_t bytes = 0;
    for (size_t group = 0; group < model->plan.n_cache_groups; group++) {
        size_t window = group_window(model, group);
        size_t most = window ? window + WINDOW_SLACK + PAGE_TOKENS : SIZE_MAX;
        bytes += (uint64_t)min_size(n_tokens, most) *
                 (group_page_bytes(&model->plan, group) / PAGE_TOKENS);
    }
    return bytes;
}

static bool grow_page_table(gander_state *state, size_t n_cached)
{
    size_t n_pages = pages_for(&state->model->plan, n_cached);
    if (!RESERVE(state->pages, state->page_capacity, n_pages))
        return false;
    while (state->n_pages < n_pages)
        state->pages[state->n_pages++] = NULL;
    return true;
}

/* The group's pages for the positions from `first` up to `end`, as indices `i` into the table. */
#define FOR_EACH_PAGE(i, state, group, first, end)                                       \
    for (size_t i = page_index(state, group, first), i##_end = pages_before(state, end); \
         (i) < i##_end; (i) += (state)->model->plan.n_cache_groups)

/* New pages must be zeroed, because attention multiplies their unused part by shares of 0. */
static bool create_pages(gander_state *state, size_t group, size_t first, size_t end)
{
    const gander_model *model = state->model;
    FOR_EACH_PAGE (i, state, group, first, end)
        if (!state->pages[i] &&
            !(state->pages[i] = block_create(&model->device, &model->plan, group)))
            return false;
    return true;
}

/* The first position that a context shift writes to. */
static size_t first_shifted(const gander_state *state, size_t group)
{
    return group_window(state->model, group) ? 0 : state_kept(state);
}

/* The most new pages that a window holds at one time during a step: for itself and a batch, for the
 * mark, and for its new place after a shift. Each of those may begin within a page. */
static size_t count_spares(const gander_state *state, size_t group, size_t n_tokens, size_t chunk)
{
    size_t window = group_window(state->model, group), cached = state_cached(state);
    size_t most = divide_up(window + WINDOW_SLACK + min_size(chunk, n_tokens), PAGE_TOKENS) + 1;
    if (state->mark.is_set)
        most += divide_up(window + min_size(state->mark.reach, n_tokens), PAGE_TOKENS) + 1;
    if (n_tokens > state_room(state))
        return most + divide_up(window, PAGE_TOKENS) + 1;
    size_t n_missing = 0;
    FOR_EACH_PAGE (i, state, group, cached, cached + n_tokens)
        n_missing += !state->pages[i];
    return min_size(most, n_missing);
}

/* The list also gets room for every page of the table, since any may be passed and join it. */
static bool create_spares(gander_state *state, size_t group, size_t count)
{
    const gander_model *model = state->model;
    if (!RESERVE(state->spares, state->spare_capacity, state->n_spares + count + state->n_pages))
        return false;
    for (; count > 0; count--, state->n_spares++)
        if (!(state->spares[state->n_spares] = block_create(&model->device, &model->plan, group)))
            return false;
    return true;
}

static gander_status reserve_pages(gander_state *state, size_t n_tokens, size_t chunk,
                                   gander_error *err)
{
    bool shifts = n_tokens > state_room(state);
    size_t cached = state_cached(state), end = cached + min_size(n_tokens, state_room(state));
    if (!grow_page_table(state, end))
        return GANDER_ERROR_MEMORY;
    for (size_t group = 0; group < state->model->plan.n_cache_groups; group++) {
        size_t first = shifts ? min_size(first_shifted(state, group), cached) : cached;
        FOR_EACH_PAGE (i, state, group, first, end)
            TRY(unshare_page(state, i, err));
        bool slides = group_window(state->model, group) && (shifts || n_tokens > chunk);
        if (!(slides ? create_spares(state, group, count_spares(state, group, n_tokens, chunk))
                     : create_pages(state, group, cached, end)))
            return GANDER_ERROR_MEMORY;
    }
    return GANDER_OK;
}

static gander_status too_long_for_memory(size_t n_tokens, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_MEMORY,
                "out of memory for a sequence of %zu tokens; free some, or use fewer", n_tokens);
}

gander_status state_reserve_step(gander_state *state, size_t n_tokens, size_t chunk,
                                 gander_error *err)
{
    size_t end = state->position + n_tokens;
    gander_status status = !RESERVE(state->tokens, state->token_capacity, end) ? GANDER_ERROR_MEMORY
                           : state->model->page_bytes && n_tokens
                               ? reserve_pages(state, n_tokens, chunk, err)
                               : GANDER_OK;
    return status == GANDER_ERROR_MEMORY ? too_long_for_memory(end, err) : status;
}

gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err)
{
    return state_reserve_step(state, n_tokens, n_tokens, err);
}

gander_status state_create_pages(gander_state *state, size_t n_cached, gander_error *err)
{
    bool has_room = grow_page_table(state, n_cached);
    for (size_t group = 0; has_room && group < state->model->plan.n_cache_groups; group++) {
        size_t window = group_window(state->model, group);
        has_room = create_pages(state, group, window ? minus(n_cached, window) : 0, n_cached);
    }
    return has_room ? GANDER_OK : too_long_for_memory(n_cached, err);
}

static void place_spares(gander_state *state, size_t group, size_t first, size_t end)
{
    FOR_EACH_PAGE (i, state, group, first, end) {
        for (size_t j = 0; !state->pages[i] && j < state->n_spares; j++) {
            if (block_header(state->spares[j])->group == group) {
                state->pages[i] = state->spares[j];
                state->spares[j] = state->spares[--state->n_spares];
            }
        }
    }
}

void state_place_pages(gander_state *state, size_t n_tokens)
{
    for (size_t group = 0; state->n_spares && group < state->model->plan.n_cache_groups; group++)
        place_spares(state, group, state_cached(state), state_cached(state) + n_tokens);
}

/* During a step that has spares, a page that no fork holds becomes one. */
static void give_up_page(gander_state *state, size_t index)
{
    const Device *device = &state->model->device;
    uint8_t *page = state->pages[index];
    state->pages[index] = NULL;
    if (!page || !state->spares || block_header(page)->holders > 1) {
        release_page(device, page);
        return;
    }
    memset(page, 0, block_header(page)->bytes);
    block_changed(device, page, true);
    state->spares[state->n_spares++] = page;
}

/* Whether a rewind to the mark may need the page that begins at cached position `first`. */
static bool mark_needs_page(const gander_state *state, size_t window, size_t first)
{
    const Mark *mark = &state->mark;
    size_t from = max_size(mark->position, state->shifted_at);
    size_t to = mark->position + min_size(mark->reach, state->position);
    return mark->is_set && from <= to && first + state->dropped < to &&
           first + state->dropped + PAGE_TOKENS + window > from;
}

static void free_passed_pages(gander_state *state)
{
    const Plan *plan = &state->model->plan;
    for (size_t group = 0; group < plan->n_cache_groups; group++) {
        size_t window = group_window(state->model, group);
        size_t needed = window ? minus(state->earliest, state->dropped + window) : 0;
        FOR_EACH_PAGE (i, state, group, 0, needed / PAGE_TOKENS * PAGE_TOKENS)
            if (state->pages[i] &&
                !mark_needs_page(state, window, i / plan->n_cache_groups * PAGE_TOKENS))
                give_up_page(state, i);
    }
}

void state_slide_windows(gander_state *state)
{
    state->earliest = max_size(state->earliest, minus(state->position, WINDOW_SLACK));
    free_passed_pages(state);
}

void state_free_spares(gander_state *state)
{
    while (state->n_spares)
        release_page(&state->model->device, state->spares[--state->n_spares]);
    free(state->spares);
    state->spares = NULL;
    state->spare_capacity = 0;
}

gander_status state_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err)
{
    const Device *device = &state->model->device;
    if (n_tokens == 0)
        return GANDER_OK;
    TRY(block_reserve(device, state->slot, is_prefill(n_tokens), err));
    for (size_t i = page_row(&state->model->plan, state_cached(state)); i < state->n_pages; i++)
        if (state->pages[i])
            TRY(block_reserve(device, state->pages[i], is_prefill(n_tokens), err));
    for (size_t i = 0; i < state->n_spares; i++)
        TRY(block_reserve(device, state->spares[i], is_prefill(n_tokens), err));
    return GANDER_OK;
}

gander_status state_leave_devices(const gander_state *state, gander_error *err)
{
    const Device *device = &state->model->device;
    TRY(state_fetch_logits(state, err));
    TRY(block_evict(device, state->slot, err));
    if (state->mark.slot)
        TRY(block_evict(device, state->mark.slot, err));
    for (size_t i = 0; i < n_held(state); i++) {
        const BlockHeader *header = *held(state, i) ? block_header(*held(state, i)) : NULL;
        if (header && header->holders == header->counters)
            TRY(block_evict(device, *held(state, i), err));
    }
    return GANDER_OK;
}

/* Fetches the pages that hold the positions from `first` up to `end`. */
static gander_status state_fetch_pages(const gander_state *state, size_t first, size_t end,
                                       gander_error *err)
{
    for (size_t i = page_row(&state->model->plan, first); i < pages_before(state, end); i++)
        if (state->pages[i])
            TRY(block_fetch(&state->model->device, state->pages[i], err));
    return GANDER_OK;
}

void state_pages_changed(gander_state *state, size_t first, size_t end)
{
    for (size_t i = page_row(&state->model->plan, first); i < pages_before(state, end); i++)
        if (state->pages[i])
            block_changed(&state->model->device, state->pages[i], false);
}

gander_status state_fetch_logits(const gander_state *state, gander_error *err)
{
    return state->has_logits
               ? slot_fetch_logits(&state->model->device, state->slot, state->logits, err)
               : GANDER_OK;
}

/* A block's entry is in the page of its last token. */
static size_t entry_position(const Cache *cache, size_t index)
{
    return (index + 1) * tokens_per_entry(cache) - 1;
}

void state_read_entry(const gander_state *state, const Cache *cache, size_t index, float *entry)
{
    const Device *device = &state->model->device;
    size_t position = entry_position(cache, index);
    device->backend->read_entry(device, cache, state_page(state, cache, position),
                                entry_index(cache, position), entry,
                                entry + entry_key_floats(cache));
}

void state_write_entry(const gander_state *state, const Cache *cache, size_t index,
                       const float *entry)
{
    const Device *device = &state->model->device;
    size_t position = entry_position(cache, index);
    device->backend->write_entry(device, cache, state_page(state, cache, position),
                                 entry_index(cache, position), entry,
                                 entry + entry_key_floats(cache));
}

gander_status state_fetch(const gander_state *state, gander_error *err)
{
    TRY(block_fetch(&state->model->device, state->slot, err));
    TRY(state_fetch_pages(state, 0, state_cached(state), err));
    TRY(source_fetch(state, err));
    return state_fetch_logits(state, err);
}

/* ---- Creating and inspecting a state ---- */

enum { FIRST_TOKEN_CAPACITY = 4096 };

gander_status gander_state_create(const gander_model *model, gander_state **out, gander_error *err)
{
    *out = NULL;
    TRY(check_takes_tokens(model, err));
    gander_state *state = mem_alloc(1, sizeof *state);
    if (!state)
        return FAIL_MEMORY(err);
    state->model = model;
    state->slot = block_create(&model->device, &model->plan, SLOT_BLOCK);
    state->logits = mem_alloc(model->info.vocabulary, sizeof *state->logits);
    if (!state->slot || !state->logits ||
        !RESERVE(state->tokens, state->token_capacity, FIRST_TOKEN_CAPACITY)) {
        gander_state_free(state);
        return FAIL_MEMORY(err);
    }
    *out = state;
    return GANDER_OK;
}

void gander_state_unmark(gander_state *state)
{
    const gander_model *model = state->model;
    Mark *mark = &state->mark;
    block_free(&model->device, mark->slot);
    pages_free(mark->journal, journal_bytes(model, mark->capacity));
    free(mark->logits);
    *mark = (Mark){0};
    free_passed_pages(state);
}

size_t mark_bytes(const gander_state *state)
{
    const gander_model *model = state->model;
    size_t copies =
        state->mark.slot ? slot_bytes(model) + model->info.vocabulary * sizeof(float) : 0;
    return copies + journal_bytes(model, state->mark.capacity);
}

size_t state_own_bytes(const gander_state *state)
{
    const gander_model_info *info = &state->model->info;
    return sizeof *state + slot_bytes(state->model) + info->vocabulary * sizeof *state->logits +
           (state->token_capacity + state->images.key_capacity) * sizeof *state->tokens +
           state->page_capacity * sizeof *state->pages + mark_bytes(state);
}

void gander_state_reset(gander_state *state)
{
    state_release_pages(state);
    gander_state_unmark(state);
    histories_free(&state->histories);
    memset(state->slot, 0, slot_bytes(state->model));
    block_changed(&state->model->device, state->slot, true);
    sequence_images_free(&state->images);
    state->position = state->dropped = state->shifted_at = state->earliest = 0;
    state->turned_back = 0;
    state->has_logits = state->invalid = false;
    state->sampled_for = NULL;
}

void gander_state_free(gander_state *state)
{
    if (!state)
        return;
    state_free_spares(state);
    state_release_pages(state);
    gander_state_unmark(state);
    histories_free(&state->histories);
    block_free(&state->model->device, state->slot);
    sequence_images_free(&state->images);
    free(state->note);
    free(state->pages);
    free(state->tokens);
    free(state->logits);
    free(state);
}

gander_status state_check_valid(const gander_state *state, gander_error *err)
{
    if (state->invalid)
        return FAIL(
            err, GANDER_ERROR_STATE,
            "this state is invalid, as a step did not finish with it; reset, rewind or load it");
    return GANDER_OK;
}

size_t gander_state_position(const gander_state *state)
{
    return state->position;
}

size_t gander_state_dropped(const gander_state *state)
{
    return state->dropped;
}

void gander_state_keep(gander_state *state, size_t n_tokens)
{
    state->keep = n_tokens;
}

const int32_t *gander_state_tokens(const gander_state *state)
{
    return state->tokens;
}

const gander_image_place *gander_state_image(const gander_state *state, size_t index)
{
    return index < state_image_positions(state, 0).count ? &state->images.places[index] : NULL;
}

static uint64_t hash_slot(const gander_state *state)
{
    return XXH3_64bits(state->slot, state->model->info.state_bytes);
}

bool state_has_logits(const gander_state *state)
{
    return state->has_logits && !state->invalid && !state->cache_edited &&
           (!state->slot_lent || hash_slot(state) == state->lent_hash);
}

const float *gander_state_logits(const gander_state *state)
{
    bool has_them = state_has_logits(state) && state_fetch_logits(state, NULL) == GANDER_OK;
    return has_them ? state->logits : NULL;
}

const char *gander_state_note(const gander_state *state)
{
    return state->note;
}

gander_status gander_state_set_note(gander_state *state, const char *note, gander_error *err)
{
    char *copy = note ? strdup(note) : NULL;
    if (note && !copy)
        return FAIL_MEMORY(err);
    free(state->note);
    state->note = copy;
    return GANDER_OK;
}

gander_status gander_state_forget_draft(gander_state *state, gander_error *err)
{
    const gander_model *model = state->model;
    if (!model->network.draft_head)
        return GANDER_OK;
    TRY(block_fetch(&model->device, state->slot, err));
    size_t trunk_bytes =
        model->info.state_bytes; /* A file has no head if its hidden row is zeros. */
    memset((uint8_t *)state->slot + trunk_bytes, 0, slot_bytes(model) - trunk_bytes);
    block_changed(&model->device, state->slot, false);
    return GANDER_OK;
}

size_t gander_state_tensor_count(const gander_state *state)
{
    return trunk_slot_tensors(state->model);
}

gander_status gander_state_tensor(gander_state *state, size_t index, gander_tensor *out,
                                  gander_error *err)
{
    TRY(state_check_valid(state, err));
    const Plan *plan = &state->model->plan;
    if (index >= trunk_slot_tensors(state->model))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no state tensor %zu: this model has %zu", index,
                    trunk_slot_tensors(state->model));
    TRY(block_fetch(&state->model->device, state->slot, err));
    block_changed(&state->model->device, state->slot, false);
    state->mark.is_set = false; /* The journal would miss an edit. */
    if (!state->slot_lent)
        state->lent_hash = hash_slot(state);
    state->slot_lent = true;
    *out = plan->slot_tensors[index].tensor;
    out->data = state->slot + plan->slot_tensors[index].offset;
    return GANDER_OK;
}

gander_status gander_state_find(gander_state *state, const char *name, gander_tensor *out,
                                gander_error *err)
{
    const Plan *plan = &state->model->plan;
    for (size_t i = 0; name && i < trunk_slot_tensors(state->model); i++)
        if (strcmp(name, plan->slot_tensors[i].tensor.name) == 0)
            return gander_state_tensor(state, i, out, err);
    if (!trunk_slot_tensors(state->model))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no state tensor \"%s\": this model has no recurrent layers", name ? name : "");
    return FAIL(err, GANDER_ERROR_NOT_FOUND, "no state tensor \"%s\": this model has %s to %s",
                name ? name : "", plan->slot_tensors[0].tensor.name,
                plan->slot_tensors[trunk_slot_tensors(state->model) - 1].tensor.name);
}

/* ---- Rewinding and forking ----
 *
 * A KV cache is simply cut, and a mark keeps the pages that a window needs for that. A recurrent
 * slot is restored from the mark's copy, and then brought forward through the journal. */

/* Marking again and again, as drafting does, allocates nothing. */
static bool reserve_journal(gander_state *state, size_t n_tokens)
{
    const gander_model *model = state->model;
    Mark *mark = &state->mark;
    if (n_tokens <= mark->capacity || journal_bytes(model, 1) == 0)
        return true;
    float *journal = n_tokens <= SIZE_MAX / journal_bytes(model, 1)
                         ? pages_alloc(journal_bytes(model, n_tokens))
                         : NULL;
    if (!journal)
        return false;
    pages_free(mark->journal, journal_bytes(model, mark->capacity));
    mark->journal = journal;
    mark->capacity = n_tokens;
    return true;
}

static bool reserve_slot_copy(gander_state *state)
{
    const gander_model *model = state->model;
    Mark *mark = &state->mark;
    return mark->slot || (mark->slot = block_create(&model->device, &model->plan, SLOT_BLOCK));
}

bool can_mark_for_draft(const gander_model *model)
{
    return model->device.backend->has_read_only_slots || model->device.holds_whole_slots;
}

bool state_mark_for_draft(gander_state *state, size_t n_tokens)
{
    const Device *device = &state->model->device;
    Mark *mark = &state->mark;
    mark->is_set = reserve_journal(state, n_tokens) &&
                   (!device->holds_whole_slots ||
                    (reserve_slot_copy(state) &&
                     slot_copy_on_devices(device, mark->slot, state->slot, NULL) == GANDER_OK));
    mark->kind = !mark->is_set               ? MARK_COPIED
                 : device->holds_whole_slots ? MARK_ON_DEVICES
                                             : MARK_IN_PLACE;
    mark->has_logits = false;
    mark->position = state->position;
    mark->reach = n_tokens;
    return mark->is_set;
}

static void end_draft_mark(gander_state *state)
{
    Mark *mark = &state->mark;
    if (mark->kind == MARK_ON_DEVICES) /* Its contents no longer matter, so nobody fetches them. */
        block_changed(&state->model->device, mark->slot, false);
    mark->is_set &= mark->kind == MARK_COPIED || mark->is_kept;
    mark->is_kept = false;
    mark->kind = MARK_COPIED;
}

void state_keep_draft_mark(gander_state *state)
{
    Mark *mark = &state->mark;
    if (mark->kind == MARK_ON_DEVICES)
        mark->is_kept = block_fetch(&state->model->device, mark->slot, NULL) == GANDER_OK;
    if (mark->kind == MARK_IN_PLACE && (mark->is_kept = reserve_slot_copy(state)))
        memcpy(mark->slot, state->slot, slot_bytes(state->model));
}

void state_abandon_draft(gander_state *state)
{
    state->invalid |= state->mark.kind == MARK_IN_PLACE && state->position != state->mark.position;
    end_draft_mark(state);
}

static bool reserve_mark(gander_state *state, size_t n_tokens)
{
    Mark *mark = &state->mark;
    return reserve_slot_copy(state) &&
           (mark->logits ||
            (mark->logits = mem_alloc(state->model->info.vocabulary, sizeof(float)))) &&
           reserve_journal(state, n_tokens);
}

gander_status gander_state_mark(gander_state *state, size_t n_tokens, gander_error *err)
{
    const gander_model_info *info = &state->model->info;
    TRY(state_check_valid(state, err));
    if (!reserve_mark(state, n_tokens))
        return FAIL(err, GANDER_ERROR_MEMORY, "out of memory for a mark that reaches %zu tokens",
                    n_tokens);
    TRY(block_fetch(&state->model->device, state->slot, err));
    TRY(state_fetch_logits(state, err));
    Mark *mark = &state->mark;
    memcpy(mark->slot, state->slot, slot_bytes(state->model));
    if ((mark->has_logits = state_has_logits(state)))
        memcpy(mark->logits, state->logits, info->vocabulary * sizeof(float));
    mark->position = state->position;
    mark->reach = n_tokens;
    mark->is_set = true;
    return GANDER_OK;
}

void mark_end_at(gander_state *state, size_t position)
{
    Mark *mark = &state->mark;
    if (mark->is_set)
        mark->reach = min_size(mark->reach, position - mark->position);
}

size_t mark_journal(const gander_state *state, float **rows)
{
    const Mark *mark = &state->mark;
    size_t used = state->position - mark->position;
    if (!mark->is_set || !mark->journal || used >= mark->reach)
        return 0;
    *rows = mark->journal + used * state->model->plan.journal_floats;
    return mark->reach - used;
}

static bool mark_covers(const Mark *mark, size_t position)
{
    return mark->is_set && position >= mark->position && position - mark->position <= mark->reach;
}

/* Whether the windows have their rows for `position`, leaving the mark aside. */
static bool windows_reach(const gander_state *state, size_t position)
{
    size_t window = state->model->info.window;
    return !window || position >= state->earliest || state->earliest <= state->dropped + window;
}

bool state_reaches(const gander_state *state, size_t position)
{
    if (position > state->position || position < state->shifted_at)
        return false;
    return (position == state->position && !state->invalid) ||
           mark_covers(&state->mark, position) ||
           (state->model->info.state_bytes == 0 && windows_reach(state, position));
}

void state_move_mark(gander_state *state, gander_state *fork)
{
    if (!windows_reach(fork, state->mark.position))
        return;
    fork->mark = state->mark;
    state->mark = (Mark){0};
}

static const float *logits_at(const gander_state *state, size_t position)
{
    const Mark *mark = &state->mark;
    if (position == state->position && state_has_logits(state))
        return state->logits;
    return mark->is_set && mark->has_logits && position == mark->position ? mark->logits : NULL;
}

/* Gives `to`, which may be `past` itself, the slot and logits that `past` had at `position`. */
static gander_status restore(const gander_state *past, size_t position, gander_state *to,
                             Program *program, gander_error *err)
{
    const gander_model *model = past->model;
    const Mark *mark = &past->mark;
    bool is_now = position == past->position && !past->invalid && mark->kind != MARK_IN_PLACE;
    if (is_now && to == past && (past->has_logits || !logits_at(past, position)))
        return GANDER_OK;
    if (is_now) {
        TRY(block_fetch(&model->device, past->slot, err));
        TRY(state_fetch_logits(past, err));
    }
    /* A model whose slot has only a draft head's hidden row needs no mark. Without one, that row
     * stays as it is, which spoils one entry of the head's cache and no result. */
    if (!is_now && slot_bytes(model) && mark_covers(mark, position)) {
        if (mark->kind == MARK_ON_DEVICES)
            TRY(block_fetch(&model->device, mark->slot, err));
        Replay replay = {&model->device,
                         &model->plan,
                         mark->kind == MARK_IN_PLACE ? past->slot : mark->slot,
                         mark->journal,
                         position - mark->position,
                         to->slot,
                         program};
        TRY(model->device.backend->replay(&replay, err));
    } else if (to != past) {
        memcpy(to->slot, past->slot, slot_bytes(model));
    }
    block_changed(&model->device, to->slot, false);
    slot_forget_logits(&model->device, to->slot);
    to->sampled_for = NULL;
    const float *logits = logits_at(past, position);
    if (logits && logits != to->logits)
        memcpy(to->logits, logits, model->info.vocabulary * sizeof *logits);
    to->has_logits = logits;
    to->slot_lent = to->cache_edited = false;
    to->earliest = min_size(past->earliest, position);
    to->position = position;
    to->invalid = false;
    return GANDER_OK;
}

gander_status state_fork_at(const gander_state *state, size_t position, gander_state **out,
                            gander_error *err)
{
    gander_state *fork;
    TRY(gander_state_create(state->model, &fork, err));
    const SequenceImages *images = &state->images;
    bool has_room =
        RESERVE(fork->tokens, fork->token_capacity, position) &&
        sequence_images_extend(&fork->images, NULL, 0, state->tokens, position, images->places,
                               places_before(images->places, images->count, position)) &&
        state_share_pages(state, position - state->dropped, fork);
    gander_status status = has_room ? restore(state, position, fork, NULL, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK) {
        gander_state_free(fork);
        return status;
    }
    memcpy(fork->tokens, state->tokens, position * sizeof *state->tokens);
    fork->dropped = state->dropped;
    fork->shifted_at = state->shifted_at;
    fork->turned_back = state->turned_back;
    fork->keep = state->keep;
    free_passed_pages(fork);
    *out = fork;
    return GANDER_OK;
}

gander_status gander_state_fork(const gander_state *state, gander_state **out, gander_error *err)
{
    *out = NULL;
    TRY(state_check_valid(state, err));
    return state_fork_at(state, state->position, out, err);
}

static gander_status explain_unreachable(const gander_state *state, size_t position,
                                         gander_error *err)
{
    const Mark *mark = &state->mark;
    if (position > state->position)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "cannot rewind to token %zu: the state is at %zu",
                    position, state->position);
    if (position < source_length(state))
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: an encoder-decoder reads its prompt of %zu tokens "
                    "whole; reset the state, and give it the new prompt",
                    position, source_length(state));
    if (position < state->shifted_at)
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: the context shifted at token %zu; keep a fork",
                    position, state->shifted_at);
    if (!mark->is_set && !state->model->info.state_bytes)
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: the sliding window goes back only to token %zu; "
                    "call gander_state_mark() beforehand, or keep a fork",
                    position, state->earliest);
    if (!mark->is_set)
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: a recurrent state goes back only to a mark; call "
                    "gander_state_mark() beforehand, or keep a fork",
                    position);
    return FAIL(err, GANDER_ERROR_STATE,
                "cannot rewind to token %zu: the mark reaches from %zu to %zu; keep a fork",
                position, mark->position, mark->position + mark->reach);
}

gander_status state_rewind(gander_state *state, size_t position, Program *program,
                           gander_error *err)
{
    Mark *mark = &state->mark;
    if (!state_reaches(state, position))
        return explain_unreachable(state, position, err);
    gander_status status = restore(state, position, state, program, err);
    state->invalid |= status != GANDER_OK && mark->kind != MARK_COPIED;
    end_draft_mark(state);
    mark->is_set &= status != GANDER_OK || position >= mark->position;
    return status;
}

void state_note_rewind(gander_state *state, size_t position)
{
    end_draft_mark(state);
    state->sampled_for = NULL;
    state->has_logits = false;
    state->earliest = min_size(state->earliest, position);
    state->position = position;
}

gander_status gander_state_rewind(gander_state *state, size_t position, gander_error *err)
{
    return state_rewind(state, position, NULL, err);
}

/* ---- Context shift ----
 *
 * A full KV cache drops its oldest tokens, after the first few. Later entries move up, and their
 * keys are rotated back by the positions that went, of which an image has fewer than tokens.
 * Recurrent state keeps all that it has seen, and a sliding window keeps its latest tokens. */

static size_t pairs_of(const Cache *cache)
{
    return cache->frequencies ? cache->frequencies->columns : 0;
}

size_t shift_scratch_floats(const gander_model *model)
{
    const Plan *plan = &model->plan;
    size_t widest = 0;
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        widest = max_size(widest, 2 * pairs_of(cache) + entry_floats(cache));
    return widest;
}

static void rotate(float *head, const float *cosines, const float *sines, size_t pairs)
{
    for (size_t i = 0; i < pairs; i++) {
        float a = head[i], b = head[pairs + i];
        head[i] = a * cosines[i] - b * sines[i];
        head[pairs + i] = b * cosines[i] + a * sines[i];
    }
}

typedef struct Shift {
    size_t tokens, positions;
} Shift;

/* Moves the cache's entries back, so that they fill the places from `first` up to `end`. */
static void shift_cache(gander_state *state, const Cache *cache, size_t first, size_t end,
                        Shift drop, float *scratch)
{
    size_t pairs = pairs_of(cache), each = tokens_per_entry(cache);
    float *cosines = scratch, *sines = cosines + pairs, *keys = sines + pairs;
    for (size_t i = 0; i < pairs; i++) { /* YaRN's amplitude is already in the keys. */
        double angle = (double)drop.positions * ((const float *)cache->frequencies->data)[i];
        cosines[i] = (float)cos(angle);
        sines[i] = (float)-sin(angle);
    }
    float *values = keys + cache->heads * cache->key_size;
    for (size_t to = entries_before(cache, first); to < entries_before(cache, end); to++) {
        state_read_entry(state, cache, to + drop.tokens / each, keys);
        /* A latent cache keeps its rotated key where the others keep values. */
        for (size_t head = 0; head < cache->heads; head++)
            rotate(cache->latent ? values : keys + head * cache->key_size, cosines, sines, pairs);
        state_write_entry(state, cache, to, keys);
    }
}

static void shift_group(gander_state *state, size_t group, Shift drop, float *scratch)
{
    const Plan *plan = &state->model->plan;
    size_t window = group_window(state->model, group);
    size_t length = state_cached(state), end = length - drop.tokens;
    size_t first = window ? minus(end, window) : state_kept(state);
    place_spares(state, group, first, end);
    for (const Cache *cache = plan->caches; cache != END_OF(plan->caches, plan->n_caches); cache++)
        if (cache->group == group)
            shift_cache(state, cache, first, end, drop, scratch);
    FOR_EACH_PAGE (i, state, group, first, length)
        if (state->pages[i])
            block_changed(&state->model->device, state->pages[i], false);
    FOR_EACH_PAGE (i, state, group, round_up(end, PAGE_TOKENS), window ? length : 0)
        give_up_page(state, i);
}

gander_status state_shift(gander_state *state, float *scratch, gander_error *err)
{
    const gander_model *model = state->model;
    size_t keep = state_kept(state), length = state_cached(state), block = model->block_tokens;
    Shift drop = {min_size(max_size((length - keep) / 2 / block, 1) * block, length - keep)};
    ImagePositions images = state_image_positions(state, 0);
    drop.positions = position_on_axis(&images, state->dropped + keep + drop.tokens, AXIS_TIME) -
                     position_on_axis(&images, state->dropped + keep, AXIS_TIME);
    TRY(state_fetch_pages(state, model->info.window ? 0 : keep, length, err));
    for (size_t group = 0; group < model->plan.n_cache_groups; group++)
        shift_group(state, group, drop, scratch);
    state->dropped += drop.tokens;
    state->turned_back += drop.positions;
    state->shifted_at = state->earliest = state->position;
    free_passed_pages(state);
    return GANDER_OK;
}

/* ---- The KV cache by name ----
 *
 * Each cache shows as two tensors: its keys, and any values. */

typedef struct CacheHalf {
    const Cache *cache;
    bool is_values;
} CacheHalf;

static size_t count_halves(const Cache *cache)
{
    return cache->value_size ? 2 : 1;
}

size_t gander_state_cache_count(const gander_state *state)
{
    size_t count = 0;
    for (size_t i = 0; i < trunk_caches(state->model); i++)
        count += count_halves(&state->model->plan.caches[i]);
    return count;
}

static CacheHalf cache_half(const gander_state *state, size_t index)
{
    const Cache *cache = state->model->plan.caches;
    for (; index >= count_halves(cache); cache++)
        index -= count_halves(cache);
    return (CacheHalf){cache, index == 1};
}

static gander_tensor describe_cache(const gander_state *state, size_t index)
{
    CacheHalf half = cache_half(state, index);
    const Cache *cache = half.cache;
    size_t cached = state_cached(state);
    size_t n_rows = cached / tokens_per_entry(cache) - window_start(cache, cached);
    size_t size = half.is_values ? cache->value_size : cache->key_size;
    return (gander_tensor){
        cache->names[half.is_values], GANDER_F32, 3, {n_rows, cache->heads, size}};
}

gander_status gander_state_cache(const gander_state *state, size_t index, gander_tensor *out,
                                 gander_error *err)
{
    if (index >= gander_state_cache_count(state))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no cache tensor %zu: this model has %zu", index,
                    gander_state_cache_count(state));
    *out = describe_cache(state, index);
    return GANDER_OK;
}

static gander_status find_rows(const gander_state *state, const char *name, size_t first_row,
                               size_t n_rows, size_t *index, gander_error *err)
{
    size_t count = gander_state_cache_count(state);
    TRY(state_check_valid(state, err));
    name = name ? name : "";
    if (!count)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no cache tensor \"%s\": this model has no attention layers", name);
    for (*index = 0; strcmp(name, describe_cache(state, *index).name) != 0;)
        if (++*index == count)
            return FAIL(err, GANDER_ERROR_NOT_FOUND,
                        "no cache tensor \"%s\": this model has %s to %s", name,
                        describe_cache(state, 0).name, describe_cache(state, count - 1).name);
    size_t rows = describe_cache(state, *index).shape[0];
    if (first_row > rows || n_rows > rows - first_row)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s has %zu rows, so not %zu from row %zu on", name,
                    rows, n_rows, first_row);
    return GANDER_OK;
}

/* The cached position of the first token of a tensor's row. */
static size_t row_position(const gander_state *state, size_t index, size_t row)
{
    const Cache *cache = cache_half(state, index).cache;
    return window_start(cache, state_cached(state)) + row * tokens_per_entry(cache);
}

/* Copies rows to `out`, or else from `in`. */
static gander_status copy_rows(const gander_state *state, size_t index, size_t first_row,
                               size_t n_rows, float *out, const float *in, gander_error *err)
{
    const Cache *cache = cache_half(state, index).cache;
    bool is_values = cache_half(state, index).is_values;
    size_t first = row_position(state, index, first_row) / tokens_per_entry(cache);
    TRY(state_fetch_pages(state, row_position(state, index, first_row),
                          row_position(state, index, first_row + n_rows), err));
    float *entry = mem_alloc(entry_floats(cache), sizeof *entry);
    if (!entry)
        return FAIL_MEMORY(err);
    float *half = is_values ? entry + entry_key_floats(cache) : entry;
    size_t width = cache->heads * (is_values ? cache->value_size : cache->key_size);
    for (size_t i = 0; i < n_rows; i++) {
        state_read_entry(state, cache, first + i, entry);
        if (out) {
            memcpy(out + i * width, half, width * sizeof *half);
        } else {
            memcpy(half, in + i * width, width * sizeof *half);
            state_write_entry(state, cache, first + i, entry);
        }
    }
    free(entry);
    return GANDER_OK;
}

gander_status gander_state_cache_read(const gander_state *state, const char *name, size_t first_row,
                                      size_t n_rows, float *values, gander_error *err)
{
    size_t index;
    TRY(find_rows(state, name, first_row, n_rows, &index, err));
    if (!values)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the rows of %s need somewhere to go", name);
    return copy_rows(state, index, first_row, n_rows, values, NULL, err);
}

gander_status gander_state_cache_write(gander_state *state, const char *name, size_t first_row,
                                       size_t n_rows, const float *values, gander_error *err)
{
    size_t index;
    TRY(find_rows(state, name, first_row, n_rows, &index, err));
    if (!values)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "there are no values for the rows of %s", name);
    gander_tensor tensor = describe_cache(state, index);
    /* Attention multiplies the rest of a page by 0, so these would reach earlier tokens too. */
    if (!all_finite(values, n_rows * tensor.shape[1] * tensor.shape[2]))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the rows for %s hold an infinity or a NaN", name);
    TRY(state_unshare(state, err));
    TRY(copy_rows(state, index, first_row, n_rows, NULL, values, err));
    size_t first = row_position(state, index, first_row);
    state_pages_changed(state, first, row_position(state, index, first_row + n_rows));
    state->cache_edited |= n_rows > 0;
    if (n_rows > 0 && first + state->dropped < state->mark.position)
        state->mark.has_logits = false; /* They too were computed from the old rows. */
    return GANDER_OK;
}

static bool last_entry_is_finite(const gander_state *state, const Cache *cache)
{
    size_t n_entries = state_cached(state) / tokens_per_entry(cache);
    if (!n_entries)
        return true;
    float *entry = mem_alloc(entry_floats(cache), sizeof *entry);
    if (entry)
        state_read_entry(state, cache, n_entries - 1, entry);
    bool is_finite = entry && all_finite(entry, entry_floats(cache));
    free(entry);
    return is_finite;
}

bool state_is_finite(const gander_state *state)
{
    const gander_model *model = state->model;
    const Plan *plan = &model->plan;
    for (size_t i = 0; i < trunk_caches(model); i++)
        if (!last_entry_is_finite(state, &plan->caches[i]))
            return false;
    return all_finite(state->slot, model->info.state_bytes / sizeof(float)) &&
           (!state->has_logits || all_finite(state->logits, model->info.vocabulary));
}
