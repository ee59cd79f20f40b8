/* From a request to the prompt of a turn. */
#include "chat/turn.h"

#include "chat/demands.h"

gander_status gander_assistant_create(const gander_template *chat_template, gander_assistant **out,
                                      gander_error *err)
{
    *out = NULL;
    if (!chat_template || !chat_template->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an assistant needs a template with a tokenizer");
    Dialect dialect;
    TRY(dialect_find(chat_template, &dialect, err));
    if (!(*out = mem_alloc(1, sizeof **out)))
        return FAIL_MEMORY(err);
    (*out)->dialect = dialect;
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
    Conversation *c = &turn->conversation;
    const Dialect *dialect = &turn->assistant->dialect;
    c->now = recall_date(&turn->assistant->recall, c, time(NULL));
    TRY(recall_arguments(&turn->assistant->recall, c, err));
    Spot end = {c->n_messages - 1, c->messages[c->n_messages - 1].content.length};
    Draft draft = {dialect, c, c->n_messages, .end = c->continues ? &end : NULL};
    TRY(draft_render(&draft, rendering, err));
    TRY(prompt_encode(dialect->chat_template, rendering, &turn->prompt, err));
    if (turn->prompt->n_tokens == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s makes an empty prompt of these messages",
                    dialect->chat_template->name);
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

static void expect_reply(gander_turn *turn, const Demands *demands)
{
    const Dialect *dialect = &turn->assistant->dialect;
    turn->rules = (CallRules){dialect->format, turn->conversation.tools, demands->single_call,
                              .only_at_start = demands->wants_json};
    turn->reply =
        turn->conversation.continues
            ? (Reply){.part = PART_ANSWER}
            : reply_after(turn->prompt, format_owns_space(dialect->chat_template, turn->prompt));
    turn->reply.rules = demands->may_call ? &turn->rules : NULL;
}

static void describe(gander_turn *turn)
{
    const gander_prompt *prompt = turn->prompt;
    size_t n_stops = 0;
    for (; n_stops < prompt->n_stops; n_stops++)
        turn->stops[n_stops] = prompt->stops[n_stops];
    const char *stop = call_syntax(turn->rules.format)->stop;
    if (turn->reply.rules && stop)
        turn->stops[n_stops++] = stop;
    turn->description = (gander_turn_prompt){prompt->tokens,
                                             prompt->n_tokens,
                                             turn->branches.counts,
                                             turn->branches.count,
                                             turn->branches.before_user,
                                             turn->stops,
                                             n_stops,
                                             turn->grammar};
}

static gander_status prepare(gander_turn *turn, const gander_turn_options *given,
                             Rendering *rendering, gander_error *err)
{
    gander_turn_options o;
    TRY(options_read(&o, sizeof o, given, err));
    if (o.cache_salt && !(turn->cache_salt = strdup(o.cache_salt)))
        return FAIL_MEMORY(err);
    const Dialect *dialect = &turn->assistant->dialect;
    Conversation *c = &turn->conversation;
    Demands demands;
    TRY(conversation_read(o.json ? (Text){o.json, o.length} : text_of(""), o.thinking, c, err));
    TRY(demands_read(c, &demands, err));
    demands.single_call |= dialect->format == CALLS_BARE_JSON; /* Its templates refuse more. */
    TRY(make_prompt(turn, rendering, err));
    if (!o.count_only) {
        TRY(demands_grammar(&demands, dialect, c, turn->prompt, &turn->grammar, err));
        TRY(branches_find(dialect, c, (RenderedPrompt){rendering, turn->prompt}, &turn->branches,
                          err));
    }
    expect_reply(turn, &demands);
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
    if (!turn)
        return FAIL_MEMORY(err);
    turn->assistant = assistant;
    Rendering rendering = {0};
    gander_status status = prepare(turn, options, &rendering, err);
    rendering_free(&rendering);
    if (status == GANDER_OK)
        *out = turn;
    else
        gander_turn_free(turn);
    return status;
}

void gander_turn_free(gander_turn *turn)
{
    if (!turn)
        return;
    conversation_free(&turn->conversation);
    gander_free(turn->prompt);
    gander_grammar_free(turn->grammar);
    reply_free(&turn->reply);
    free(turn->ids);
    free(turn->delta_text);
    free(turn->cache_salt);
    free(turn);
}

const gander_turn_prompt *gander_turn_describe(const gander_turn *turn)
{
    return &turn->description;
}
