/* From a request to the prompt of a turn. */
#include "chat/turns/turn.h"

#include "chat/turns/constraints.h"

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
    c->now = recall_date(&turn->assistant->recall, c, time(NULL));
    TRY(recall_arguments(&turn->assistant->recall, c, err));
    Position end = {c->n_messages - 1, c->messages[c->n_messages - 1].content.length};
    Variation variation = {traits, c, c->n_messages, .end = c->continues ? &end : NULL};
    TRY(variation_render(&variation, rendering, err));
    TRY(prompt_encode(traits->chat_template, rendering, &turn->input->prompt, err));
    if (turn->input->prompt->n_tokens == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s makes an empty prompt of these messages",
                    traits->chat_template->name);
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

static void expect_reply(gander_turn *turn, const Constraints *constraints)
{
    const TemplateTraits *traits = &turn->assistant->traits;
    turn->input->rules =
        (CallRules){traits->format, turn->input->conversation.tools, constraints->single_call,
                    .only_at_start = constraints->wants_json};
    turn->reply = turn->input->conversation.continues
                      ? (Reply){.part = PART_ANSWER}
                      : reply_after(turn->input->prompt,
                                    format_owns_space(traits->chat_template, turn->input->prompt));
    turn->reply.rules = constraints->may_call ? &turn->input->rules : NULL;
    turn->input->empty_reply = turn->reply;
}

static void describe(gander_turn *turn)
{
    const gander_prompt *prompt = turn->input->prompt;
    size_t n_stops = 0;
    for (; n_stops < prompt->n_stops; n_stops++)
        turn->input->stops[n_stops] = prompt->stops[n_stops];
    const char *stop = call_syntax(turn->input->rules.format)->stop;
    if (turn->reply.rules && stop)
        turn->input->stops[n_stops++] = stop;
    turn->input->description = (gander_turn_prompt){prompt->tokens,
                                                    prompt->n_tokens,
                                                    turn->input->branches.counts,
                                                    turn->input->branches.count,
                                                    turn->input->branches.before_user,
                                                    turn->input->stops,
                                                    n_stops,
                                                    turn->input->grammar};
}

static gander_status prepare(gander_turn *turn, const gander_turn_options *given,
                             Rendering *rendering, gander_error *err)
{
    gander_turn_options o;
    TRY(options_read(&o, sizeof o, given, err));
    if (o.cache_salt && !(turn->input->cache_salt = strdup(o.cache_salt)))
        return FAIL_MEMORY(err);
    const TemplateTraits *traits = &turn->assistant->traits;
    Conversation *c = &turn->input->conversation;
    Constraints constraints;
    TRY(conversation_read(o.json ? (Text){o.json, o.length} : text_of(""), o.thinking, c, err));
    TRY(constraints_read(c, &constraints, err));
    constraints.single_call |= traits->format == CALLS_BARE_JSON; /* Its templates refuse more. */
    TRY(make_prompt(turn, rendering, err));
    if (!o.count_only) {
        TRY(constraints_grammar(&constraints, traits, c, turn->input->prompt, &turn->input->grammar,
                                err));
        TRY(branches_find(traits, c, (RenderedPrompt){rendering, turn->input->prompt},
                          &turn->input->branches, err));
    }
    expect_reply(turn, &constraints);
    describe(turn);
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
    turn->input->n_turns = 1;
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
    turn->input->n_turns++;
    return GANDER_OK;
}

static void release_input(TurnInput *input)
{
    if (--input->n_turns > 0)
        return;
    conversation_free(&input->conversation);
    gander_free(input->prompt);
    gander_grammar_free(input->grammar);
    free(input->cache_salt);
    free(input);
}

void gander_turn_free(gander_turn *turn)
{
    if (!turn)
        return;
    release_input(turn->input);
    reply_free(&turn->reply);
    free(turn->stops);
    free(turn->ids);
    free(turn->delta_text);
    free(turn);
}

const gander_turn_prompt *gander_turn_describe(const gander_turn *turn)
{
    return &turn->input->description;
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
    r.branches = prompt->branches;
    r.n_branches = prompt->n_branches;
    r.context_keep = prompt->context_keep;
    r.cache_salt = turn->input->cache_salt ? turn->input->cache_salt : r.cache_salt;
    options_write(request, &r, sizeof r);
    return GANDER_OK;
}
