#include "fields.h"

#include "log.h"

#include <math.h>

enum {
    NOWHERE = 0,
    ON_BOTH_COMPLETIONS = ON_CHAT | ON_COMPLETIONS,
    ON_CHATS = ON_CHAT | ON_RESPONSES | ON_MESSAGES,
    EVERYWHERE = ON_CHATS | ON_COMPLETIONS,
};

/* Many clients send every field that they know, at its default. So a route that does not obey a
 * field still takes a value that changes nothing: an empty one, one of `words`, or a number from
 * `least` to `most`, where false is 0 and true is 1. */
typedef struct FieldRule {
    const char *names; /* Each is followed by a space, as each of `words` is. */
    unsigned routes;
    double least, most;
    const char *words;
} FieldRule;

static const FieldRule rules[] = {
    /* These are obeyed. */
    {"model stream state cache_salt seed temperature top_p top_k min_p logit_bias "
     "repetition_penalty repeat_penalty repeat_last_n presence_penalty frequency_penalty "
     "penalty_decay dry_multiplier dry_base dry_allowed_length dry_penalty_last_n "
     "dry_sequence_breakers xtc_probability xtc_threshold max_tokens max_completion_tokens "
     "max_output_tokens max_new_tokens n_predict num_predict min_tokens stop stop_sequences "
     "stop_token_ids ignore_eos force_close response_format json_schema regex grammar ebnf "
     "guided_json guided_regex guided_grammar guided_choice structured_outputs ",
     EVERYWHERE},
    {"tools reasoning reasoning_effort thinking think enable_thinking "
     "thinking_budget thinking_budget_tokens thinking_token_budget reasoning_budget "
     "reasoning_budget_tokens output_config ",
     ON_CHATS, -1, 0, "none "},
    {"tool_choice parallel_tool_calls ", ON_CHATS, 0, 1, "none auto "},
    {"messages ", ON_CHAT | ON_MESSAGES},
    {"n ", ON_BOTH_COMPLETIONS, 1, 1},
    {"logprobs return_token_ids ", ON_BOTH_COMPLETIONS},
    {"top_logprobs continue_final_message ", ON_CHAT},
    {"add_generation_prompt include_reasoning ", ON_CHAT, 1, 1},
    {"verbosity modalities ", ON_CHAT, .words = "medium "},
    {"prompt echo add_special_tokens ", ON_COMPLETIONS},
    {"best_of ", ON_COMPLETIONS, 1, 1},
    {"input instructions text previous_response_id include truncation ", ON_RESPONSES,
     .words = "disabled "},
    {"system output_format context_management ", ON_MESSAGES},

    /* These do not change a reply here: they are for billing, tracing, caching or speed, or they
     * adjust something that is refused below. */
    {"user metadata store stream_options service_tier safety_identifier prediction "
     "prompt_cache_key prompt_cache_retention prompt_cache_options storage_routing client_metadata "
     "access_programs background_options image max_tool_calls cache_control diagnostics speed "
     "inference_geo billing_policy fallbacks fallback_credit_token server_timeout_minutes betas "
     "anthropic_beta anthropic_version user_profile_id workspace_id chat_template_kwargs "
     "cache_prompt id_slot n_cache_reuse timings_per_token return_progress sse_ping_interval "
     "verbose backend_sampling reasoning_control mirostat_tau mirostat_eta mirostat_lr "
     "dynatemp_exponent adaptive_decay smoothing_curve priority request_id session_id "
     "stream_interval length_penalty truncation_side spaces_between_special_tokens "
     "guided_decoding_backend media_io_kwargs mm_processor_kwargs keep_alive ",
     EVERYWHERE},

    /* OpenAI's and Anthropic's. */
    {"audio functions web_search_options moderation suffix conversation background container "
     "mcp_servers compaction thread resumption personality multi_agent ",
     NOWHERE},
    {"function_call ", NOWHERE, .words = "none auto "},
    /* llama-server's, and those of the servers like it. */
    {"mirostat mirostat_mode dynatemp_range dynamic_temperature top_a smoothing_factor "
     "epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha samplers n_indent n_probs "
     "n_keep n_discard lora grammar_lazy grammar_triggers preserved_tokens response_fields "
     "post_sampling_probs return_tokens generation_prompt reasoning_budget_message banned_strings "
     "custom_token_bans ban_eos_token options format ",
     NOWHERE},
    {"typical_p typical tfs tfs_z n_cmpl num_beams parse_tool_calls ", NOWHERE, 1, 1},
    {"min_keep ", NOWHERE, 0, 1},
    {"top_n_sigma adaptive_target t_max_predict_ms ", NOWHERE, -INFINITY, 0},
    {"reasoning_format ", NOWHERE, .words = "auto deepseek parsed "},
    /* vLLM's. */
    {"use_beam_search allowed_token_ids bad_words truncate_prompt_tokens prompt_logprobs "
     "include_stop_str_in_output logprob_token_ids logits_processors chat_template documents "
     "prompt_embeds guided_whitespace_pattern structural_tag return_tokens_as_token_ids "
     "return_prompt_text repetition_detection watermarking vllm_xargs kv_transfer_params ",
     NOWHERE},
    {"skip_special_tokens ", NOWHERE, 1, 1},
};

static bool is_listed(const char *list, Text word)
{
    for (size_t length; list && *list; list += length + 1)
        if (text_equals((Text){list, length = strcspn(list, " ")}, word))
            return true;
    return false;
}

static const FieldRule *find_rule(const char *name)
{
    for (const FieldRule *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        if (is_listed(rule->names, text_of(name)))
            return rule;
    return NULL;
}

/* An empty "web_search_options" is what turns the search on. */
static bool changes_nothing(const FieldRule *rule, const char *name, json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_string:
        return !json_text(value).length || is_listed(rule->words, json_text(value));
    case json_type_array:
        return json_object_array_length(value) == 0;
    case json_type_object:
        return json_object_object_length(value) == 0 && strcmp(name, "web_search_options") != 0;
    default:
        return json_object_get_double(value) >= rule->least &&
               json_object_get_double(value) <= rule->most;
    }
}

/* The log. */

enum { MAX_LOGGED = 256, LONGEST_LOGGED = 48 };

static struct {
    Mutex lock;
    char names[MAX_LOGGED][LONGEST_LOGGED + 1];
    size_t count;
} logged = {MUTEX_INITIALIZER};

/* A client could put any text in a name, so only short identifiers are logged. */
static void log_once(const char *what, const char *name)
{
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
    size_t length = strlen(name);
    if (!length || length > LONGEST_LOGGED || strspn(name, letters) < length)
        return;
    mutex_lock(&logged.lock);
    bool is_new = logged.count < MAX_LOGGED;
    for (size_t i = 0; is_new && i < logged.count; i++)
        is_new = strcmp(logged.names[i], name) != 0;
    if (is_new) {
        memcpy(logged.names[logged.count++], name, length + 1);
        log_line("ignoring the %s \"%s\"%s", what, name,
                 logged.count == MAX_LOGGED ? "; no more such names will be logged" : "");
    }
    mutex_unlock(&logged.lock);
}

/* A turn refuses every other type of tool. */
static void log_hosted_tools(Field tools)
{
    for (size_t i = 0; i < field_count(tools); i++) {
        Text type = json_text(json_member(json_object_array_get_idx(tools.value, i), "type"));
        if (text_starts_with(type, text_of("web_search")) ||
            text_is_among(type, (const char *[]){"image_generation", "local_shell", NULL}))
            log_once("hosted tool", type.bytes);
    }
}

static bool check_count(Exchange *x)
{
    enum { MAX_FIELDS = 1024 };
    if (json_object_object_length(x->json.value) <= MAX_FIELDS)
        return true;
    refuse(&x->problem, PROBLEM_TOO_LARGE, "a request can have at most %d fields", MAX_FIELDS);
    return false;
}

void fields_log_unknown(Exchange *x, const char *const *known)
{
    if (!check_count(x))
        return;
    json_object_iter member;
    json_object_object_foreachC(x->json.value, member)
    {
        if (member.val && !text_is_among(text_of(member.key), known))
            log_once("unknown field", member.key);
    }
}

void fields_check(Exchange *x, Routes route)
{
    if (!check_count(x))
        return;
    json_object_iter member;
    json_object_object_foreachC(x->json.value, member)
    {
        const FieldRule *rule = find_rule(member.key);
        if (!member.val || (rule && rule->routes & route))
            continue;
        if (!rule)
            log_once("unknown field", member.key);
        else if (!changes_nothing(rule, member.key, member.val))
            field_refuse(field_member(x->json, member.key), GANDER_ERROR_UNSUPPORTED,
                         "is not supported%s; leave it out", rule->routes ? " on this route" : "");
    }
    if (route == ON_RESPONSES)
        log_hosted_tools(field_member(x->json, "tools"));
}
