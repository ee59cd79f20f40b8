/* A turn makes a prompt of a request, and then deltas of the reply's pieces. */
#include "chat/turns/turn.h"

#include "base/thread.h"
#include "cache/tree.h"
#include "chat/turns/branches.h"
#include "chat/turns/continued_thought.h"
#include "chat/turns/fit.h"
#include "chat/turns/images.h"
#include "chat/turns/recall.h"
#include "chat/turns/reply.h"
#include "chat/turns/reply_grammar.h"
#include "generate/sections.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

struct gander_assistant {
    TemplateTraits traits;
    Mutex lock; /* For `recall`. */
    Recall recall;
};

/* How much of the reply has been given out as deltas. */
typedef struct Delivered {
    size_t thought, answer, calls;
    bool name;        /* Whether the next call's name is out already. */
    size_t arguments; /* How much of that call's arguments. */
} Delivered;

/* A special token that is a tag, and how many bytes of text come before it. */
typedef struct Marker {
    Text spelling;
    size_t offset;
} Marker;

/* The generator holds back text that may become a stop string, but a special token has no text to
 * hold. So a marker waits here until the text of all earlier tokens has come. */
typedef struct MarkerQueue {
    gander_decoder *decoder;
    size_t n_decoded, n_received; /* Bytes of text. */
    Marker *items;
    size_t count, capacity;
} MarkerQueue;

/* All that is made of a request before the reply begins. A turn shares it with its forks. */
typedef struct TurnInput {
    size_t n_references;
    Conversation conversation;
    Text begun_thought; /* The reply continues this, unless its bytes are NULL. */
    char *cache_salt;
    gander_prompt *prompt; /* It has one token for each image. */
    ImageList images;
    IdList expanded; /* If there are images: the prompt with all of their tokens. */
    BranchList branches;
    gander_grammar *grammar; /* Of the whole reply. */
    gander_grammar
        *call_grammar; /* Or else of each call from its `trigger` on, if a tool is strict. */
    const char *trigger;
    const char *stops[N_RWKV_STOPS + 1];
    gander_reply_format format;
    gander_turn_prompt description;
    CallRules rules;
    Reply empty_reply; /* It knows what the prompt has begun, and owns no memory. */
} TurnInput;

struct gander_turn {
    gander_assistant *assistant;
    TurnInput *input;
    /* Made by gander_turn_fill_request(). The stops are the caller's and then the turn's. */
    gander_generate_options generate;
    const char **stops;

    Reply reply;
    MarkerQueue markers;
    bool has_ended, has_failed;
    CallId *ids; /* Of the reply's calls. */
    size_t n_ids, ids_capacity, n_recalled;
    Delivered delivered;
    gander_delta delta;
    char *delta_text; /* With room for whatever has not been delivered. */
    size_t delta_capacity;
};

gander_status gander_assistant_create(const gander_template *chat_template, gander_assistant **out,
                                      gander_error *err)
{
    *out = NULL;
    if (!chat_template || !chat_template->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an assistant needs a template with a tokenizer");
    TemplateTraits traits;
    TRY(template_traits_find(chat_template, &traits, err));
    if (!(*out = mem_alloc(1, sizeof **out)))
        return FAIL_MEMORY(err);
    (*out)->traits = traits;
    (*out)->lock = (Mutex)MUTEX_INITIALIZER;
    return GANDER_OK;
}

void gander_assistant_free(gander_assistant *assistant)
{
    if (assistant)
        recall_free(&assistant->recall);
    free(assistant);
}

static gander_status make_prompt(gander_turn *turn, Rendering *rendering, gander_error *err)
{
    Conversation *c = &turn->input->conversation;
    const TemplateTraits *traits = &turn->assistant->traits;
    mutex_lock(&turn->assistant->lock);
    c->now = recall_date(&turn->assistant->recall, c, time(NULL));
    gander_status status = recall_arguments(&turn->assistant->recall, c, err);
    mutex_unlock(&turn->assistant->lock);
    TRY(status);
    Text thought = turn->input->begun_thought =
        take_open_thought(c, traits->chat_template->thought_tags);
    TRY(fit_prompt(traits, c, thought, rendering, &turn->input->prompt, err));
    if (turn->input->prompt->n_tokens == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s makes an empty prompt of these messages",
                    traits->chat_template->name);
    TurnInput *input = turn->input;
    input->images = images_list(c);
    if (input->images.count)
        TRY(images_expand(&input->images, input->prompt->tokens, input->prompt->n_tokens,
                          &input->expanded, err));
    return GANDER_OK;
}

/* After "Assistant:" a reply starts with a space, which the template will write again. */
static bool format_owns_space(const gander_template *t, const gander_prompt *prompt)
{
    size_t length;
    const char *last =
        gander_token_bytes(t->tokenizer, prompt->tokens[prompt->n_tokens - 1], &length);
    return t->is_rwkv || (length && last[length - 1] == ':');
}

static bool constrains_answer(const Conversation *c)
{
    return c->wants_json || c->regex.bytes || c->gbnf.bytes;
}

static gander_status make_grammar(TurnInput *input, const TemplateTraits *traits, gander_error *err)
{
    const Conversation *c = &input->conversation;
    ThoughtTags tags = traits->chat_template->thought_tags;
    /* Gemma 4 thinks only if it is asked to. */
    bool thinks = c->thinking == GANDER_THINKING_DEFAULT ? tags != THOUGHT_CHANNEL
                                                         : c->thinking == GANDER_THINKING_ON;
    thinks = json_member_bool(c->variables, "enable_thinking", thinks);
    ReplyRules rules = {
        .prompt = input->prompt,
        .may_think = traits->thinks_unasked && thinks,
        .thought_tags = tags,
        .may_be_json = !c->must_call && c->wants_json,
        .schema = c->schema,
        .tools = c->callable,
        .format = traits->format,
        .single_call = c->single_call,
        .regex = c->must_call ? (Text){0} : c->regex,
        .gbnf = c->must_call ? (Text){0} : c->gbnf,
        .skips_space = format_owns_space(traits->chat_template, input->prompt),
    };
    if (!c->must_call && !constrains_answer(c))
        return strict_call_grammar(&rules, &input->trigger, &input->call_grammar, err);
    return reply_grammar(&rules, &input->grammar, err);
}

static void expect_reply(TurnInput *input, const TemplateTraits *traits, bool streams_calls)
{
    const Conversation *c = &input->conversation;
    bool skips_space = format_owns_space(traits->chat_template, input->prompt);
    input->rules = (CallRules){traits->format,
                               c->tools,
                               c->single_call,
                               .only_at_start = constrains_answer(c),
                               .is_constrained = input->grammar != NULL,
                               .streams = streams_calls};
    input->empty_reply =
        c->continues ? (Reply){.part = PART_ANSWER} : reply_after(input->prompt, skips_space);
    input->empty_reply.thought_tags = traits->chat_template->thought_tags;
    if (input->begun_thought.length)
        input->empty_reply.skips_space = false;
    input->empty_reply.rules = c->callable.count ? &input->rules : NULL;
}

static void describe(TurnInput *input)
{
    const gander_prompt *prompt = input->prompt;
    size_t n_stops = 0;
    for (; n_stops < prompt->n_stops; n_stops++)
        input->stops[n_stops] = prompt->stops[n_stops];
    const char *stop = call_syntax(input->rules.format)->stop;
    if (input->empty_reply.rules && stop)
        input->stops[n_stops++] = stop;
    const Reply *reply = &input->empty_reply;
    const char *call_closing = reply->rules ? call_closing_tag(input->rules.format) : NULL;
    input->format = (gander_reply_format){
        .first = reply->part == PART_UNKNOWN   ? SECTION_START
                 : reply->part == PART_THOUGHT ? SECTION_THOUGHT
                                               : SECTION_ANSWER,
        .thought_tags = reply->thought_tags,
        .skips_bracket = reply->skips_bracket,
        .skips_space = reply->skips_space,
        .thinking_budget = input->conversation.thinking_budget,
        .n_stops = n_stops,
        .call_opening = call_closing ? call_syntax(input->rules.format)->trigger : NULL,
        .call_closing = call_closing,
        .trigger = input->trigger,
        .call_grammar = input->call_grammar,
    };
    input->description =
        (gander_turn_prompt){input->images.count ? input->expanded.ids : prompt->tokens,
                             input->images.count ? input->expanded.count : prompt->n_tokens,
                             input->branches.counts,
                             input->branches.count,
                             input->branches.before_user,
                             input->stops,
                             n_stops,
                             input->grammar,
                             &input->format,
                             input->images.items,
                             input->images.count};
}

static gander_status prepare(gander_turn *turn, const gander_turn_options *given,
                             Rendering *rendering, gander_error *err)
{
    TurnInput *input = turn->input;
    const TemplateTraits *traits = &turn->assistant->traits;
    Conversation *c = &input->conversation;
    gander_turn_options o;
    TRY(options_read(&o, sizeof o, given, err));
    if (o.cache_salt && !(input->cache_salt = strdup(o.cache_salt)))
        return FAIL_MEMORY(err);
    TRY(conversation_read(&o, c, err));
    TRY(images_load(c, &o, err));
    c->single_call |= traits->format == CALLS_BARE_JSON; /* Llama 3's templates refuse a second. */
    TRY(make_prompt(turn, rendering, err));
    if (!o.count_only) {
        TRY(make_grammar(input, traits, err));
        TRY(branches_find(traits, c, (RenderedPrompt){rendering, input->prompt}, &input->branches,
                          err));
    }
    expect_reply(input, traits, o.streams_calls);
    describe(input);
    turn->reply = input->empty_reply;
    return GANDER_OK;
}

gander_status gander_turn_create(gander_assistant *assistant, const gander_turn_options *options,
                                 gander_turn **out, gander_error *err)
{
    *out = NULL;
    if (!assistant)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a turn needs an assistant");
    gander_turn *turn = mem_alloc(1, sizeof *turn);
    if (!turn || !(turn->input = mem_alloc(1, sizeof *turn->input))) {
        free(turn);
        return FAIL_MEMORY(err);
    }
    turn->assistant = assistant;
    turn->input->n_references = 1;
    Rendering rendering = {0};
    gander_status status = prepare(turn, options, &rendering, err);
    rendering_free(&rendering);
    if (status == GANDER_OK)
        *out = turn;
    else
        gander_turn_free(turn);
    return status;
}

gander_status gander_turn_fork(const gander_turn *turn, gander_turn **out, gander_error *err)
{
    if (!(*out = mem_alloc(1, sizeof **out)))
        return FAIL_MEMORY(err);
    **out = (gander_turn){turn->assistant, turn->input, .reply = turn->input->empty_reply};
    turn->input->n_references++;
    return GANDER_OK;
}

static void release_input(TurnInput *input)
{
    if (--input->n_references > 0)
        return;
    conversation_free(&input->conversation);
    gander_free(input->prompt);
    free(input->expanded.ids);
    gander_grammar_free(input->grammar);
    gander_grammar_free(input->call_grammar);
    free(input->cache_salt);
    free(input);
}

void gander_turn_free(gander_turn *turn)
{
    if (!turn)
        return;
    release_input(turn->input);
    reply_free(&turn->reply);
    gander_decoder_free(turn->markers.decoder);
    free(turn->markers.items);
    free(turn->stops);
    free(turn->ids);
    free(turn->delta_text);
    free(turn);
}

const gander_turn_prompt *gander_turn_describe(const gander_turn *turn)
{
    return &turn->input->description;
}

/* A model may leave out the namespace, which does no harm if only one tool has that name. */
const gander_tool_identity *gander_turn_find_tool(const gander_turn *turn, const char *name)
{
    const Conversation *c = &turn->input->conversation;
    const Tool *tool = find_tool(c->tools, text_of(name));
    if (tool)
        return &c->identities[tool - c->tools.items];
    const gander_tool_identity *found = NULL;
    for (size_t i = 0; i < c->tools.count; i++) {
        if (strcmp(c->identities[i].name, name) != 0)
            continue;
        if (found)
            return NULL;
        found = &c->identities[i];
    }
    return found;
}

static gander_status complete_options(gander_turn *turn, const gander_generate_options *given,
                                      gander_error *err)
{
    const gander_turn_prompt *prompt = &turn->input->description;
    gander_generate_options options;
    TRY(options_read(&options, sizeof options, given, err));
    if (options.n_stops && !options.stops)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_stops is set, but stops is NULL");
    size_t n_stops = options.n_stops + prompt->n_stops;
    const char **stops = mem_alloc(n_stops, sizeof *stops);
    if (!stops)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n_stops; i++)
        stops[i] = i < options.n_stops ? options.stops[i] : prompt->stops[i - options.n_stops];
    free(turn->stops);
    options.size = sizeof options;
    options.stops = turn->stops = stops;
    options.n_stops = n_stops;
    options.grammar = prompt->grammar ? prompt->grammar : options.grammar;
    options.format = prompt->format;
    turn->generate = options;
    return GANDER_OK;
}

gander_status gander_turn_fill_request(gander_turn *turn, gander_request *request,
                                       gander_error *err)
{
    if (!request)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_turn_fill_request() needs a request");
    const gander_turn_prompt *prompt = &turn->input->description;
    gander_request r;
    TRY(options_read(&r, sizeof r, request, err));
    if (r.generate != &turn->generate) /* Otherwise it was filled before. */
        TRY(complete_options(turn, r.generate, err));
    r.generate = &turn->generate;
    r.tokens = prompt->tokens;
    r.n_tokens = prompt->n_tokens;
    r.images = prompt->images;
    r.n_images = prompt->n_images;
    r.branches = prompt->branches;
    r.n_branches = prompt->n_branches;
    r.context_keep = prompt->context_keep;
    r.cache_salt = turn->input->cache_salt ? turn->input->cache_salt : r.cache_salt;
    options_write(request, &r, sizeof r);
    return GANDER_OK;
}

size_t turns_shared_tokens(const gander_turn *one, const gander_turn *other)
{
    const gander_turn_prompt *a = &one->input->description, *b = &other->input->description;
    size_t shared = common_prefix(a->tokens, b->tokens, min_size(a->n_tokens, b->n_tokens));
    return before_merges(&one->assistant->traits, a->tokens, shared);
}

/* Reading the reply. */

/* Some vocabularies make the tags of thoughts and calls special tokens, which decode to nothing. */
static Text hidden_marker(const gander_turn *turn, const gander_piece *piece)
{
    const gander_tokenizer *tokenizer = turn->assistant->traits.chat_template->tokenizer;
    Text spelling = text_of("");
    if (piece->finish == GANDER_FINISH_EOS || piece->finish == GANDER_FINISH_STOP ||
        !tokenizer_is_special(tokenizer, piece->token))
        return spelling;
    spelling.bytes = gander_token_bytes(tokenizer, piece->token, &spelling.length);
    bool is_marker = is_thought_marker(turn->reply.thought_tags, spelling) ||
                     (turn->reply.rules && is_call_marker(turn->input->rules.format, spelling));
    return is_marker ? spelling : text_of("");
}

static gander_status queue_marker(gander_turn *turn, const gander_piece *piece, gander_error *err)
{
    MarkerQueue *q = &turn->markers;
    if (!q->decoder)
        TRY(gander_decoder_create(turn->assistant->traits.chat_template->tokenizer, false,
                                  &q->decoder, err));
    size_t length;
    gander_decoder_push(q->decoder, piece->token, &length);
    q->n_decoded += length;
    Text spelling = hidden_marker(turn, piece);
    if (spelling.length == 0)
        return GANDER_OK;
    if (!RESERVE(q->items, q->capacity, q->count + 1))
        return FAIL_MEMORY(err);
    /* With nothing held back, the marker follows this piece's text, whatever the tokens were. */
    q->items[q->count++] =
        (Marker){spelling, max_size(q->n_decoded, q->n_received + piece->length)};
    return GANDER_OK;
}

/* Adds text to the reply, and the markers whose turn has come. A stop string takes with it the
 * markers that come after its start. */
static gander_status add_in_order(gander_turn *turn, Text text, bool is_stopped, gander_error *err)
{
    MarkerQueue *q = &turn->markers;
    size_t done = 0;
    for (; done < q->count; done++) {
        const Marker *marker = &q->items[done];
        size_t before = marker->offset - min_size(marker->offset, q->n_received);
        if (before > text.length && (!turn->has_ended || is_stopped))
            break;
        before = min_size(before, text.length);
        TRY(reply_add(&turn->reply, text_slice(text, 0, before), TEXT_OPEN, err));
        TRY(reply_add(&turn->reply, marker->spelling, TEXT_OPEN, err));
        q->n_received += before;
        text = text_from(text, before);
    }
    if (done)
        memmove(q->items, q->items + done, (q->count -= done) * sizeof *q->items);
    q->n_received += text.length;
    return reply_add(&turn->reply, text, TEXT_OPEN, err);
}

/* Fails if the tool is strict, but its schema cannot be enforced. */
static gander_status check_enforced(const TurnInput *input, Text name, gander_error *err)
{
    const Tool *tool = find_tool(input->conversation.tools, name);
    if (!tool || !tool->is_strict || input->grammar)
        return GANDER_OK;
    ReplyRules alone = {input->prompt, .tools = {tool, 1}, .format = input->rules.format};
    gander_grammar *grammar;
    TRY(reply_grammar(&alone, &grammar, err));
    gander_grammar_free(grammar);
    return GANDER_OK;
}

/* Gives each new call an id, and has the assistant recall those that are whole. */
static gander_status note_calls(gander_turn *turn, gander_error *err)
{
    const CallList *calls = &turn->reply.calls;
    if (!RESERVE(turn->ids, turn->ids_capacity, calls->count))
        return FAIL_MEMORY(err);
    for (; turn->n_ids < calls->count; turn->n_ids++) {
        TRY(check_enforced(turn->input, call_list_get(calls, turn->n_ids).name, err));
        TRY(call_id_create(&turn->ids[turn->n_ids], err));
    }
    for (size_t i = turn->n_recalled; i < calls->count && calls->items[i].state != CALL_PARTIAL;
         turn->n_recalled = ++i) {
        if (calls->items[i].state == CALL_BROKEN)
            continue;
        mutex_lock(&turn->assistant->lock);
        gander_status status = recall_add_call(
            &turn->assistant->recall, call_list_get(calls, i).arguments, &turn->ids[i], err);
        mutex_unlock(&turn->assistant->lock);
        TRY(status);
    }
    return GANDER_OK;
}

static gander_status add_piece(gander_turn *turn, const gander_piece *piece, Text text,
                               gander_error *err)
{
    Reply *reply = &turn->reply;
    gander_finish finish = piece ? piece->finish : GANDER_FINISH_NONE;
    bool has_ended_itself = finish == GANDER_FINISH_EOS || finish == GANDER_FINISH_STOP;
    if (piece)
        TRY(queue_marker(turn, piece, err));
    TRY(add_in_order(turn, text, finish == GANDER_FINISH_STOP, err));
    if (turn->has_ended)
        TRY(reply_add(reply, text_of(""), has_ended_itself ? TEXT_ENDED : TEXT_CUT, err));
    TRY(note_calls(turn, err));
    size_t longest = max_size(max_size(reply->thought.length - turn->delivered.thought,
                                       reply->answer.length - turn->delivered.answer),
                              reply->calls.text.length);
    return RESERVE(turn->delta_text, turn->delta_capacity, longest + 1) ? GANDER_OK
                                                                        : FAIL_MEMORY(err);
}

gander_status gander_turn_read(gander_turn *turn, const gander_piece *piece, gander_error *err)
{
    Text text = piece && piece->text ? (Text){piece->text, piece->length} : text_of("");
    if (turn->has_failed)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an earlier piece of this reply was lost");
    if (turn->has_ended)
        return piece ? FAIL(err, GANDER_ERROR_ARGUMENT, "the reply has already ended") : GANDER_OK;
    if (utf8_valid_length(text) < text.length)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the text of a piece must be UTF-8");
    turn->has_ended = !piece || piece->finish;
    gander_status status = add_piece(turn, piece, text, err);
    turn->has_failed = status != GANDER_OK;
    return status;
}

static const gander_delta *give(gander_turn *turn, gander_delta_kind kind, Text text)
{
    memcpy(turn->delta_text, text.bytes, text.length);
    turn->delta_text[text.length] = '\0';
    turn->delta = (gander_delta){kind, turn->delta_text, text.length};
    return &turn->delta;
}

static const gander_delta *give_up_to(gander_turn *turn, gander_delta_kind kind,
                                      const TextBuffer *part, size_t *given, size_t end)
{
    Text text = text_slice(text_buffer_view(part), *given, end);
    *given = end;
    return give(turn, kind, text);
}

/* Gives the next call's name, then its arguments, and then the news that it is broken. A partial
 * call may have nothing more to give yet. */
static const gander_delta *give_call(gander_turn *turn)
{
    Delivered *delivered = &turn->delivered;
    size_t index = delivered->calls;
    ToolCall call = call_list_get(&turn->reply.calls, index);
    CallState state = turn->reply.calls.items[index].state;
    bool is_done = delivered->name && state != CALL_PARTIAL;
    if (!delivered->name)
        give(turn, GANDER_DELTA_CALL, call.name);
    else if (state == CALL_BROKEN)
        give(turn, GANDER_DELTA_CALL_BROKEN, call.name);
    else if (delivered->arguments < call.arguments.length)
        give(turn, GANDER_DELTA_ARGUMENTS, text_from(call.arguments, delivered->arguments));
    else
        return NULL;
    turn->delta.call = index;
    turn->delta.call_id = turn->ids[index].text;
    delivered->arguments = delivered->name && !is_done ? call.arguments.length : 0;
    delivered->name = !is_done;
    delivered->calls += is_done;
    return &turn->delta;
}

const gander_delta *gander_turn_next(gander_turn *turn)
{
    const Reply *reply = &turn->reply;
    Delivered *delivered = &turn->delivered;
    if (turn->has_failed)
        return NULL;
    if (delivered->thought < reply->thought.length)
        return give_up_to(turn, GANDER_DELTA_THOUGHT, &reply->thought, &delivered->thought,
                          reply->thought.length);
    bool has_call = delivered->calls < reply->calls.count;
    size_t end =
        has_call ? reply->calls.items[delivered->calls].answer_length : reply->answer.length;
    if (delivered->answer < end)
        return give_up_to(turn, GANDER_DELTA_ANSWER, &reply->answer, &delivered->answer, end);
    return has_call ? give_call(turn) : NULL;
}

/* The reply as a client will send it back. */
static gander_status gather_reply(const gander_turn *turn, Arena *arena, TextBuffer *content,
                                  TextBuffer *thought, Message *out, gander_error *err)
{
    const Conversation *c = &turn->input->conversation;
    const Reply *reply = &turn->reply;
    *out = c->continues ? c->messages[c->n_messages - 1] : (Message){ROLE_ASSISTANT};
    text_buffer_append(content, out->content);
    text_buffer_append(content, text_buffer_view(&reply->answer));
    out->content = text_buffer_view(content);
    text_buffer_append(thought, turn->input->begun_thought);
    text_buffer_append(thought, text_buffer_view(&reply->thought));
    if (thought->length)
        out->thought = text_buffer_view(thought);
    if (turn->n_ids && !(out->calls = arena_alloc(arena, turn->n_ids, sizeof *out->calls)))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < turn->n_ids; i++) {
        if (reply->calls.items[i].state != CALL_WHOLE)
            continue;
        out->calls[out->n_calls] = call_list_get(&reply->calls, i);
        out->calls[out->n_calls++].id = text_of(turn->ids[i].text);
    }
    TRY(text_buffer_status(thought, err));
    return text_buffer_status(content, err);
}

gander_status gander_turn_prepare_next(gander_turn *turn, gander_scheduler *scheduler,
                                       gander_error *err)
{
    if (!scheduler || turn->has_failed)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "preparing the next turn needs a scheduler, and a reply that was read whole");
    const TurnInput *input = turn->input;
    gander_request request = {sizeof request, .context_keep = input->branches.before_user,
                              .prompt_only = true, .when_idle = true,
                              .cache_salt = input->cache_salt};
    Arena arena = {0};
    TextBuffer content = {0}, thought = {0};
    Message reply;
    gander_status status = gather_reply(turn, &arena, &content, &thought, &reply, err);
    if (status == GANDER_OK)
        status = branches_prepare_next(&turn->assistant->traits, &input->conversation, reply,
                                       request, scheduler, err);
    text_buffer_free(&content);
    text_buffer_free(&thought);
    arena_free(&arena);
    return status;
}
