#include "chat/conversation/thinking.h"

static void turn(Conversation *c, bool is_on)
{
    c->thinking = is_on ? GANDER_THINKING_ON : GANDER_THINKING_OFF;
}

static bool read_level(Conversation *c, Field effort)
{
    int index = field_choice(effort, (const char *[]){EFFORT_NAMES, NULL});
    if (index >= 0)
        c->effort = (Effort)(EFFORT_NONE + index);
    return index >= 0;
}

void thinking_read_effort(Conversation *c, Field effort)
{
    if (read_level(c, effort))
        turn(c, c->effort > EFFORT_MINIMAL);
}

void thinking_read_config(Conversation *c, Field owner)
{
    read_level(c, field_member(field_optional(owner, "output_config", json_type_object), "effort"));
}

/* To llama-server and vLLM, a budget of -1 is none. */
static void read_budget(Conversation *c, Field owner, const char *key)
{
    int64_t budget = field_integer(owner, key, -1, INT32_MAX, -1);
    if (budget >= 0)
        c->thinking_budget = (size_t)budget;
    if (budget == 0)
        turn(c, false);
}

static void read_switch(Conversation *c, Field owner, const char *key)
{
    if (field_optional(owner, key, json_type_boolean).value)
        turn(c, field_flag(owner, key, false));
}

/* OpenAI's object, with OpenRouter's "enabled" and "max_tokens". */
static void read_reasoning(Conversation *c, Field reasoning)
{
    enum { AUTO, CURRENT_TURN, ALL_TURNS };
    if (json_member(reasoning.value, "max_tokens"))
        turn(c, true);
    thinking_read_effort(c, field_member(reasoning, "effort"));
    read_switch(c, reasoning, "enabled");
    read_budget(c, reasoning, "max_tokens");
    field_choice(field_member(reasoning, "mode"), (const char *[]){"standard", NULL});
    int context = field_choice(field_member(reasoning, "context"),
                               (const char *[]){"auto", "current_turn", "all_turns", NULL});
    if (context > AUTO)
        c->thinking_turns = context == CURRENT_TURN ? 1 : ALL_THINKING_TURNS;
}

/* Anthropic's object, which other servers take in chat completions too. */
static void read_thinking(Conversation *c, Field request)
{
    enum { DISABLED };
    static const char *const types[] = {"disabled", "enabled", "adaptive", "between_tools", NULL};
    if (json_member_of_type(request.value, "thinking", json_type_boolean)) {
        read_switch(c, request, "thinking");
        return;
    }
    Field thinking = field_optional(request, "thinking", json_type_object);
    if (thinking.value)
        turn(c,
             field_choice(field_required(thinking, "type", json_type_string), types) != DISABLED);
    read_budget(c, thinking, "budget_tokens");
}

void thinking_read(Conversation *c, Field request)
{
    static const char *const budgets[] = {"thinking_budget", "thinking_budget_tokens",
                                          "thinking_token_budget", "reasoning_budget",
                                          "reasoning_budget_tokens"};
    thinking_read_config(c, request);
    thinking_read_effort(c, field_member(request, "reasoning_effort"));
    read_reasoning(c, field_optional(request, "reasoning", json_type_object));
    read_thinking(c, request);
    if (json_member_string(request.value, "think")) /* Ollama's is a level or a switch. */
        thinking_read_effort(c, field_member(request, "think"));
    else
        read_switch(c, request, "think");
    read_switch(c, request, "enable_thinking");
    for (size_t i = 0; i < COUNT_OF(budgets); i++)
        read_budget(c, request, budgets[i]);
}

void thinking_drop_old(Conversation *c)
{
    size_t n_turns = 0;
    bool has_reply = true; /* The turn that is being read. The last one has, or is about to. */
    for (size_t i = c->n_messages; c->thinking_turns && i-- > 0;) {
        Message *m = &c->messages[i];
        if (n_turns >= c->thinking_turns)
            m->thought = (Text){0};
        n_turns += m->role == ROLE_USER && has_reply;
        has_reply = m->role != ROLE_USER;
    }
}
