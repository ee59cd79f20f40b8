#include "chat/turns/fit.h"

#include "base/utf8.h"
#include "chat/turns/continued_thought.h"
#include "chat/turns/images.h"

/* Tokenizing megabytes takes seconds. So ever longer starts of a very long text are tried first. A
 * start's last tokens may differ from the whole text's, so it must pass the context by a margin. */
static gander_status check_start(const gander_template *t, const Rendering *whole, size_t context,
                                 gander_error *err)
{
    enum { BYTES_PER_TOKEN = 6, SHORTEST = 64 << 10, MARGIN = 1024 };
    if (!context || whole->text.length / BYTES_PER_TOKEN < context)
        return GANDER_OK;
    for (size_t length = max_size(BYTES_PER_TOKEN * context, SHORTEST);
         length <= whole->text.length / 2; length *= 2) {
        Rendering start = *whole;
        start.text.length = start.own.length = utf8_valid_length((Text){whole->text.bytes, length});
        gander_prompt *prompt;
        TRY(prompt_encode(t, &start, &prompt, err));
        size_t count = prompt->n_tokens;
        gander_free(prompt);
        /* OpenAI's and Anthropic's clients each know a full context by one of these phrases. */
        if (count > context + MARGIN)
            return FAIL(err, GANDER_ERROR_CONTEXT,
                        "prompt is too long: %zu tokens > %zu maximum; its start alone exceeds the "
                        "available context size, so shorten it",
                        count, context);
    }
    return GANDER_OK;
}

/* The prompt is the variation that has all of the messages, and no made-up ones. */
static gander_status make_prompt(const TemplateTraits *traits, const Conversation *c, Text thought,
                                 Rendering *rendering, gander_prompt **out, gander_error *err)
{
    rendering_free(rendering);
    gander_free(*out);
    *out = NULL;
    Place end = {c->n_messages - 1, c->messages[c->n_messages - 1].content.length};
    Variation variation = {traits, c, c->n_messages, .end = c->continues ? &end : NULL};
    TRY(variation_render(&variation, rendering, err));
    if (thought.bytes)
        TRY(append_open_thought(rendering, traits->chat_template->thought_tags, thought, err));
    TRY(check_start(traits->chat_template, rendering, c->context, err));
    TRY(prompt_encode(traits->chat_template, rendering, out, err));
    (*out)->opens_thought |= thought.bytes != NULL;
    return GANDER_OK;
}

/* Truncation. */

enum { TOKEN_BYTES = 4 }; /* About as many as a token of text has. */

static size_t size_of(const Conversation *c, const Message *m)
{
    enum { FRAME = 16 }; /* For what the template writes around a message. */
    size_t size =
        FRAME + m->content.length + m->thought.length + TOKEN_BYTES * images_count_tokens(c, m);
    for (size_t i = 0; i < m->n_calls; i++)
        size += FRAME + m->calls[i].arguments.length;
    return size;
}

/* Lists the messages from which a shortened conversation may go on. A result is never parted from
 * its call. The cuts lie about a sixteenth of the context apart, counted from the start, so that
 * the next turns are cut at the same place and find their prefix cached. */
static size_t find_cuts(const Conversation *c, size_t *cuts)
{
    size_t first = c->messages[0].role == ROLE_SYSTEM, count = 0, size = 0, last = 0;
    for (size_t i = first + 1; i < c->n_messages; i++) {
        size += size_of(c, &c->messages[i - 1]);
        if (c->messages[i].role == ROLE_TOOL)
            continue;
        last = i;
        if (size >= c->context * TOKEN_BYTES / 16) {
            cuts[count++] = i;
            size = 0;
        }
    }
    if (last && (!count || cuts[count - 1] != last))
        cuts[count++] = last;
    return count;
}

/* Keeps the system message, the messages from `cut` on, and the user's that they answer. */
static void cut_at(Conversation *c, const Message *all, size_t n_all, size_t cut)
{
    size_t count = all[0].role == ROLE_SYSTEM, user = cut;
    while (user > 0 && all[user].role != ROLE_USER)
        user--;
    if (user < cut && all[user].role == ROLE_USER)
        c->messages[count++] = all[user];
    memcpy(c->messages + count, all + cut, (n_all - cut) * sizeof *all);
    c->n_messages = count + n_all - cut;
    c->n_breakpoints = 0;
}

static bool leaves_room(const Conversation *c, const gander_prompt *prompt)
{
    size_t reply = min_size(c->reply_tokens ? c->reply_tokens : SIZE_MAX, c->context / 4);
    ImageList images = images_list(c);
    return prompt &&
           images_expanded_count(&images, prompt->tokens, prompt->n_tokens) + reply <= c->context;
}

/* Finds the first cut that leaves room by bisection, or else takes the last. */
static gander_status truncate_to_fit(const TemplateTraits *traits, Conversation *c, Text thought,
                                     Rendering *rendering, gander_prompt **out, gander_error *err)
{
    size_t n_all = c->n_messages;
    Message *all = arena_alloc(&c->arena, n_all, sizeof *all);
    size_t *cuts = arena_alloc(&c->arena, n_all, sizeof *cuts);
    if (!all || !cuts)
        return FAIL_MEMORY(err);
    memcpy(all, c->messages, n_all * sizeof *all);
    size_t n_cuts = find_cuts(c, cuts), low = 0;
    for (size_t high = n_cuts ? n_cuts - 1 : 0; low < high;) {
        size_t middle = low + (high - low) / 2;
        cut_at(c, all, n_all, cuts[middle]);
        if (make_prompt(traits, c, thought, rendering, out, NULL) == GANDER_ERROR_MEMORY)
            return FAIL_MEMORY(err);
        if (leaves_room(c, *out))
            high = middle;
        else
            low = middle + 1;
    }
    if (n_cuts)
        cut_at(c, all, n_all, cuts[low]);
    return make_prompt(traits, c, thought, rendering, out, err);
}

gander_status fit_prompt(const TemplateTraits *traits, Conversation *c, Text thought,
                         Rendering *rendering, gander_prompt **out, gander_error *err)
{
    gander_status status = make_prompt(traits, c, thought, rendering, out, err);
    bool is_too_long = status == GANDER_ERROR_CONTEXT || (!status && !leaves_room(c, *out));
    if (c->truncates && c->context && is_too_long)
        return truncate_to_fit(traits, c, thought, rendering, out, err);
    return status;
}
