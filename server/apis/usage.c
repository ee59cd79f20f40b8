/* What a generation cost. */
#include "generation.h"

#include <math.h>

gander_usage generation_usage(const Generation *generation)
{
    gander_usage sum = {0};
    for (const Choice *c = generation->choices; c < generation->choices + generation->n_choices;
         c++) {
        const gander_usage *u = &c->usage;
        if (c->index % generation->n == 0) {
            sum.prompt_tokens += c->n_prompt;
            sum.matched_tokens += c->n_skipped + u->matched_tokens;
            sum.reused_tokens += c->n_skipped + u->reused_tokens;
            sum.gap = sum.gap ? sum.gap : u->gap;
        }
        sum.reply_tokens += choice_length(c) - c->n_prompt;
        sum.drafted_tokens += u->drafted_tokens;
        sum.accepted_tokens += u->accepted_tokens;
        sum.dropped_tokens += u->dropped_tokens;
        sum.wait_seconds = fmax(sum.wait_seconds, u->wait_seconds);
        sum.prompt_seconds = fmax(sum.prompt_seconds, u->prompt_seconds);
        sum.reply_seconds = fmax(sum.reply_seconds, u->reply_seconds);
    }
    return sum;
}

size_t generation_thought_tokens(const Generation *generation)
{
    size_t sum = 0;
    for (size_t i = 0; i < generation->n_choices; i++)
        sum += generation->choices[i].thought_tokens;
    return sum;
}

void generation_write_report(Generation *generation)
{
    gander_usage u = generation_usage(generation);
    json_printf(
        &generation->out,
        ",'gander':{'prompt_tokens':%zu,'matched_tokens':%zu,'reused_tokens':%zu,'gap':%s,"
        "'reply_tokens':%zu,'drafted_tokens':%zu,'accepted_tokens':%zu,'dropped_tokens':%zu,"
        "'wait_seconds':%g,'prompt_seconds':%g,'reply_seconds':%g}",
        u.prompt_tokens, u.matched_tokens, u.reused_tokens, gander_gap_name(u.gap), u.reply_tokens,
        u.drafted_tokens, u.accepted_tokens, u.dropped_tokens, u.wait_seconds, u.prompt_seconds,
        u.reply_seconds);
}
