#include "chat/turns/branches.h"

#include "chat/turns/images.h"
#include "text/tokenizer.h"

/* Comparing a variation with a prompt. */

/* Where a token begins. */
typedef struct Anchor {
    size_t token, byte;
} Anchor;

/* The first place from `from` on where the template itself spells `part`, within `end` bytes. */
static bool find_own(const Rendering *r, Text part, size_t from, size_t end, size_t *at)
{
    for (; from < end; from = *at + 1) {
        const char *found = text_search(text_slice(text_buffer_view(&r->text), from, end), part);
        if (!found)
            return false;
        *at = (size_t)(found - r->text.bytes);
        if (!memchr(r->own.bytes + *at, 0, part.length))
            return true;
    }
    return false;
}

/* The last special token within `end` bytes. Encoding starts afresh at each, so what comes before
 * it need not be encoded again. */
static Anchor last_anchor(const gander_tokenizer *tokenizer, RenderedPrompt known, size_t end)
{
    Anchor anchor = {0};
    for (size_t i = 0, from = 0, at; i < known.prompt->n_tokens; i++) {
        if (!tokenizer_is_special(tokenizer, known.prompt->tokens[i]))
            continue;
        Text spelling;
        spelling.bytes = gander_token_bytes(tokenizer, known.prompt->tokens[i], &spelling.length);
        if (!find_own(known.rendering, spelling, from, end, &at))
            break;
        anchor = (Anchor){i, at};
        from = at + spelling.length;
    }
    return anchor;
}

static gander_status compare(const gander_tokenizer *tokenizer, const Rendering *other,
                             RenderedPrompt known, size_t *count)
{
    Text text = text_buffer_view(&other->text),
         known_text = text_buffer_view(&known.rendering->text);
    size_t same = 0, most = min_size(text.length, known_text.length);
    while (same < most && text.bytes[same] == known_text.bytes[same])
        same++;
    if (same == 0)
        return GANDER_OK;
    Anchor anchor = last_anchor(tokenizer, known, same);
    IdList rest = {0};
    gander_status status =
        tokenizer_encode_chat(tokenizer, text_from(text, anchor.byte),
                              (const uint8_t *)other->own.bytes + anchor.byte, &rest, NULL);
    most = min_size(anchor.token + rest.count, known.prompt->n_tokens);
    *count = anchor.token;
    while (*count < most && rest.ids[*count - anchor.token] == known.prompt->tokens[*count])
        ++*count;
    free(rest.ids);
    return status;
}

/* Counts the first tokens that a variation shares with the known prompt. The count is 0 if the
 * template refuses the variation. */
static gander_status count_shared(const Variation *variation, RenderedPrompt known, size_t *count,
                                  gander_error *err)
{
    *count = 0;
    Rendering other = {0};
    gander_status status = variation_render(variation, &other, NULL);
    if (status == GANDER_OK)
        status = compare(variation->traits->chat_template->tokenizer, &other, known, count);
    rendering_free(&other);
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}

size_t before_merges(const TemplateTraits *traits, const int32_t *tokens, size_t count)
{
    return count - (count && traits->tokens_merge &&
                    !tokenizer_is_added(traits->chat_template->tokenizer, tokens[count - 1]));
}

/* Finding the branches of a prompt. */

/* Each branch costs a pass over the weights and a snapshot. So a candidate is dropped if it lies
 * within this many tokens after the one before. */
enum { NEAR = 8 };

typedef struct Candidate {
    size_t count;
    bool is_stable; /* Every next turn will resume exactly here, so it is never dropped. */
} Candidate;

typedef struct Finder {
    const TemplateTraits *traits;
    const Conversation *conversation;
    RenderedPrompt known;
    ImageList images;
    Candidate found[MAX_BRANCHES]; /* Ascending. */
    size_t n_found;
    gander_error *err;
} Finder;

/* The conversation as it may go on: `pair` is a reply and the message after it. The variation is
 * cut off where that message's content begins, a place that is kept in `end`. */
static Variation next_exchange(const TemplateTraits *traits, const Conversation *c,
                               const Message pair[2], Place *end)
{
    *end = (Place){c->n_messages - c->continues + 1};
    return (Variation){traits, c, c->n_messages - c->continues, pair, 2, end};
}

static void add_candidate(Finder *f, Candidate candidate)
{
    candidate.count = images_expanded_count(&f->images, f->known.prompt->tokens, candidate.count);
    size_t at = f->n_found++;
    for (; at && f->found[at - 1].count > candidate.count; at--)
        f->found[at] = f->found[at - 1];
    f->found[at] = candidate;
}

static void add_before_merges(Finder *f, size_t count)
{
    add_candidate(f, (Candidate){before_merges(f->traits, f->known.prompt->tokens, count)});
}

static gander_status try_place(Finder *f, Place place, size_t n_messages)
{
    Variation variation = {f->traits, f->conversation, n_messages, .end = &place};
    size_t count;
    TRY(count_shared(&variation, f->known, &count, f->err));
    add_before_merges(f, count);
    return GANDER_OK;
}

/* Adds the starts of the first and the last message of the user. */
static gander_status try_users(Finder *f, size_t *before_user)
{
    const Conversation *c = f->conversation;
    size_t first = c->messages[0].role == ROLE_SYSTEM, last = c->n_messages - 1;
    Variation head = {f->traits, c, first, &(Message){ROLE_USER, text_of("")}, 1, &(Place){first}};
    TRY(count_shared(&head, f->known, before_user, f->err));
    add_before_merges(f, *before_user);
    *before_user = images_expanded_count(&f->images, f->known.prompt->tokens, *before_user);
    while (last > first && c->messages[last].role != ROLE_USER)
        last--;
    return last > first ? try_place(f, (Place){last}, last + 1) : GANDER_OK;
}

/* A breakpoint at the very end is skipped, since try_next_exchange() finds a better one there. */
static gander_status try_breakpoints(Finder *f)
{
    const Conversation *c = f->conversation;
    size_t last = c->n_messages - 1;
    for (const Place *at = c->breakpoints; at < c->breakpoints + c->n_breakpoints; at++)
        if (at->is_tool || at->index < last ||
            (at->index == last && at->offset < c->messages[last].content.length))
            TRY(try_place(f, *at, c->n_messages));
    return GANDER_OK;
}

/* Another question about the same images parts from this prompt just after the last of them. */
static void add_last_image(Finder *f)
{
    const gander_prompt *prompt = f->known.prompt;
    int32_t end_token = gander_model_describe(f->images.model)->image_end_token;
    size_t count = prompt->n_tokens;
    while (count && prompt->tokens[count - 1] != end_token)
        count--;
    add_candidate(f, (Candidate){count});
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

/* Adds the end of what the next prompt will keep of this one, if the reply has no thought and a
 * message of role `next` follows it. The made-up reply begins with line breaks, because only white
 * space can merge into a token that ends in one, and many templates trim it. */
static gander_status try_next_exchange(Finder *f, Role next)
{
    const Conversation *c = f->conversation;
    ToolCall call = {text_of("a1b2c3d4e"), text_of("call"), text_of("{}")};
    Message pair[] = {{ROLE_ASSISTANT, text_of("\n\n\nYes")}, {next, text_of("Why")}};
    Place end;
    if (c->continues)
        pair[0] = c->messages[c->n_messages - 1];
    if (next == ROLE_TOOL) {
        pair[0].calls = &call;
        pair[0].n_calls = 1;
        pair[1].call_id = call.id;
    }
    Variation variation = next_exchange(f->traits, c, pair, &end);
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
    Finder f = {traits, conversation, known, images_list(conversation), .err = err};
    *out = (BranchList){0};
    TRY(try_users(&f, &out->before_user));
    TRY(try_breakpoints(&f));
    if (f.images.count)
        add_last_image(&f);
    TRY(try_next_exchange(&f, ROLE_USER));
    if (conversation->tools.count)
        TRY(try_next_exchange(&f, ROLE_TOOL));
    size_t previous = 0;
    for (const Candidate *next = f.found; next < f.found + f.n_found; next++)
        if (next->count - previous > (next->is_stable ? 0 : NEAR))
            previous = out->counts[out->count++] = next->count;
    return GANDER_OK;
}

/* Preparing the next turn. */

typedef struct NextTurn {
    const TemplateTraits *traits;
    const Conversation *conversation;
    gander_request request; /* With all that does not depend on the tokens. */
    gander_scheduler *scheduler;
    Message reply;
    Rendering latest;
    gander_error *err;
} NextTurn;

/* Finds where the reply begins. A client that edits it, or asks for another, resumes there. */
static gander_status find_reply(const NextTurn *f, Variation variation, const gander_prompt *known,
                                size_t *count)
{
    const Conversation *c = variation.conversation;
    Message pair[] = {variation.more[0], variation.more[1]};
    pair[0].thought = (Text){0};
    if (!c->continues)
        pair[0].content = text_of(text_starts_with(pair[0].content, text_of("Y")) ? "No" : "Yes");
    else
        pair[0].content = c->messages[c->n_messages - 1].content;
    variation.more = pair;
    TRY(count_shared(&variation, (RenderedPrompt){&f->latest, known}, count, f->err));
    *count = before_merges(variation.traits, known->tokens, *count);
    return GANDER_OK;
}

static gander_status submit(const NextTurn *f, const Variation *variation,
                            const gander_prompt *known)
{
    size_t count = before_merges(variation->traits, known->tokens, known->n_tokens), branch;
    TRY(find_reply(f, *variation, known, &branch));
    ImageList images = images_list(f->conversation);
    IdList expanded = {0};
    gander_status status =
        images.count ? images_expand(&images, known->tokens, count, &expanded, NULL) : GANDER_OK;
    branch = images_expanded_count(&images, known->tokens, branch);
    gander_request request = f->request;
    request.tokens = images.count ? expanded.ids : known->tokens;
    request.n_tokens = images.count ? expanded.count : count;
    request.images = images.items;
    request.n_images = images.count;
    request.branches = &branch;
    request.n_branches = branch > 0 && branch < request.n_tokens;
    if (status == GANDER_OK && count)
        status = gander_scheduler_submit(f->scheduler, &request, NULL, NULL);
    free(expanded.ids);
    /* Any other failure, such as a full context, is reported when the real request comes. */
    return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(f->err) : GANDER_OK;
}

/* Prepares for a next message of role `next`, from a client that does or does not send the thought
 * back. It skips a case that the template refuses, or renders just as it did the one before. */
static gander_status prepare_case(NextTurn *f, Role next, bool keeps_thought)
{
    const Conversation *c = f->conversation;
    const TemplateTraits *traits = f->traits;
    Message pair[] = {f->reply, {next, text_of("")}};
    if (!keeps_thought)
        pair[0].thought = (Text){0};
    if (next == ROLE_TOOL)
        pair[1].call_id = f->reply.calls[0].id;
    Place end;
    Variation variation = next_exchange(traits, c, pair, &end);
    Rendering rendering = {0};
    gander_prompt *known = NULL;
    gander_status status = variation_render(&variation, &rendering, NULL);
    if (status == GANDER_OK &&
        !text_equals(text_buffer_view(&rendering.text), text_buffer_view(&f->latest.text)))
        status = prompt_encode(traits->chat_template, &rendering, &known, NULL);
    rendering_free(&f->latest);
    f->latest = rendering;
    if (status == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(f->err);
    status = known ? submit(f, &variation, known) : GANDER_OK;
    gander_free(known);
    return status;
}

/* Guesses from the last reply in the conversation whether this client sends thoughts back. */
static bool seems_to_keep_thoughts(const Conversation *c)
{
    for (size_t i = c->n_messages; i-- > 0;)
        if (c->messages[i].role == ROLE_ASSISTANT)
            return c->messages[i].thought.bytes != NULL;
    return true;
}

/* The newest idle request runs first, so the likeliest case comes last. */
static gander_status prepare_cases(NextTurn *f, Role next)
{
    bool keeps = seems_to_keep_thoughts(f->conversation);
    if (f->reply.thought.bytes)
        TRY(prepare_case(f, next, !keeps));
    return prepare_case(f, next, keeps);
}

gander_status branches_prepare_next(const TemplateTraits *traits, const Conversation *conversation,
                                    Message reply, gander_request request,
                                    gander_scheduler *scheduler, gander_error *err)
{
    NextTurn f = {traits, conversation, request, scheduler, reply, .err = err};
    gander_status status = prepare_cases(&f, ROLE_USER);
    if (status == GANDER_OK && reply.n_calls)
        status = prepare_cases(&f, ROLE_TOOL);
    rendering_free(&f.latest);
    return status;
}
