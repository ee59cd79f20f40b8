#include "chat/turns/branches.h"

/* A branch costs a pass over the weights and a snapshot, so one this close before it will do. */
enum { NEAR = 8 };

typedef struct Candidate {
    size_t count;
    bool is_stable; /* Every next turn starts there, so no token may be lost. */
} Candidate;

typedef struct Finder {
    const TemplateTraits *traits;
    const Conversation *conversation;
    RenderedPrompt known;
    Candidate found[MOST_BRANCHES]; /* Ascending. */
    size_t n_found;
    gander_error *err;
} Finder;

Position position_in_pair(const Conversation *c, size_t which)
{
    return (Position){c->n_messages - c->continues + which};
}

Variation variation_going_on(const TemplateTraits *traits, const Conversation *c,
                             const Message pair[2], const Position *end)
{
    return (Variation){traits, c, c->n_messages - c->continues, pair, 2, end};
}

static void add_candidate(Finder *f, Candidate candidate)
{
    size_t at = f->n_found++;
    for (; at && f->found[at - 1].count > candidate.count; at--)
        f->found[at] = f->found[at - 1];
    f->found[at] = candidate;
}

static void add_before_merges(Finder *f, size_t count)
{
    add_candidate(f, (Candidate){before_merges(f->traits, f->known.prompt->tokens, count)});
}

static gander_status try_position(Finder *f, Position position, size_t n_messages)
{
    Variation variation = {f->traits, f->conversation, n_messages, .end = &position};
    size_t count;
    TRY(count_shared(&variation, f->known, &count, f->err));
    add_before_merges(f, count);
    return GANDER_OK;
}

static gander_status try_users(Finder *f, size_t *before_user)
{
    const Conversation *c = f->conversation;
    size_t first = c->messages[0].role == ROLE_SYSTEM, last = c->n_messages - 1;
    Variation head = {f->traits,         c, first, &(Message){ROLE_USER, text_of("")}, 1,
                      &(Position){first}};
    TRY(count_shared(&head, f->known, before_user, f->err));
    add_before_merges(f, *before_user);
    while (last > first && c->messages[last].role != ROLE_USER)
        last--;
    return last > first ? try_position(f, (Position){last}, last + 1) : GANDER_OK;
}

/* The stable points serve for a mark at the very end. */
static gander_status try_marks(Finder *f)
{
    const Conversation *c = f->conversation;
    size_t last = c->n_messages - 1;
    for (const Position *mark = c->marks; mark < c->marks + c->n_marks; mark++)
        if (mark->is_tool || mark->index < last ||
            (mark->index == last && mark->offset < c->messages[last].content.length))
            TRY(try_position(f, *mark, c->n_messages));
    return GANDER_OK;
}

static bool ends_line(const Finder *f, size_t index)
{
    const gander_prompt *prompt = f->known.prompt;
    if (index >= prompt->n_tokens)
        return false;
    size_t length;
    const char *bytes =
        gander_token_bytes(f->traits->chat_template->tokenizer, prompt->tokens[index], &length);
    return length && bytes[length - 1] == '\n';
}

/* What is left of the prompt when a reply with no thought is history, and a `next` follows. A line
 * break merges only with white space, so the reply begins with some, which many templates trim. */
static gander_status try_going_on(Finder *f, Role next)
{
    const Conversation *c = f->conversation;
    ToolCall call = {text_of("a1b2c3d4e"), text_of("call"), text_of("{}")};
    Message pair[] = {{ROLE_ASSISTANT, text_of("\n\n\nYes")}, {next, text_of("Why")}};
    Position end = position_in_pair(c, 1);
    if (c->continues)
        pair[0] = c->messages[c->n_messages - 1];
    if (next == ROLE_TOOL) {
        pair[0].calls = &call;
        pair[0].n_calls = 1;
        pair[1].call_id = call.id;
    }
    Variation variation = variation_going_on(f->traits, c, pair, &end);
    size_t count;
    TRY(count_shared(&variation, f->known, &count, f->err));
    bool is_at_break = (count && ends_line(f, count - 1)) || ends_line(f, count);
    if (c->continues || !is_at_break)
        count = before_merges(f->traits, f->known.prompt->tokens, count);
    add_candidate(f, (Candidate){count, .is_stable = true});
    return GANDER_OK;
}

gander_status branches_find(const TemplateTraits *traits, const Conversation *conversation,
                            RenderedPrompt known, BranchList *out, gander_error *err)
{
    Finder f = {traits, conversation, known, .err = err};
    *out = (BranchList){0};
    TRY(try_users(&f, &out->before_user));
    TRY(try_marks(&f));
    TRY(try_going_on(&f, ROLE_USER));
    if (conversation->tools)
        TRY(try_going_on(&f, ROLE_TOOL));
    size_t previous = 0;
    for (const Candidate *next = f.found; next < f.found + f.n_found; next++)
        if (next->count - previous > (next->is_stable ? 0 : NEAR))
            previous = out->counts[out->count++] = next->count;
    return GANDER_OK;
}
