/* One reply, as it grows from pieces. */
#include "generation.h"

#include <stdlib.h>
#include <string.h>

size_t choice_length(const Choice *c)
{
    return c->tokens.length / sizeof(int32_t);
}

const int32_t *choice_tokens(const Choice *c)
{
    static const int32_t none[1];
    return c->tokens.bytes ? (const int32_t *)c->tokens.bytes : none;
}

bool choice_is_cut(const Choice *c)
{
    return c->finish != GANDER_FINISH_EOS && c->finish != GANDER_FINISH_STOP;
}

const gander_candidate *choice_scores(const Choice *c, size_t position)
{
    size_t first = c->generation->has_prompt_logprobs ? 0 : c->n_prompt;
    return (const gander_candidate *)c->scores.bytes +
           (position - first) * (1 + c->generation->n_top);
}

void choice_score(Choice *c, const gander_piece *piece)
{
    gander_candidate row[1 + GANDER_MAX_TOP] = {{piece->token, piece->logprob}};
    for (size_t i = 0; i < c->generation->n_top; i++)
        row[1 + i] = i < piece->n_top ? piece->top[i] : (gander_candidate){-1};
    text_buffer_add(&c->scores, row, (1 + c->generation->n_top) * sizeof *row);
    if (c->scores.failed)
        refuse_for_memory(&c->generation->problem);
}

static bool is_live(const Choice *c)
{
    return c->generation->streams && c->generation->exchange && !c->generation->problem.kind;
}

static void close_part(Choice *c)
{
    if (c->n_parts && is_live(c) && c->generation->writer->close_part)
        c->generation->writer->close_part(c, &c->parts[c->n_parts - 1]);
}

static void open_part(Choice *c, PartKind kind, const gander_delta *delta)
{
    close_part(c);
    bool is_full = (c->n_parts & (c->n_parts - 1)) == 0; /* It doubles at each power of two. */
    Part *parts = is_full ? realloc(c->parts, (2 * c->n_parts + 1) * sizeof *parts) : c->parts;
    if (!parts) {
        refuse_for_memory(&c->generation->problem);
        return;
    }
    c->parts = parts;
    Part *part = &parts[c->n_parts++];
    *part = (Part){kind};
    if (kind == PART_CALL) {
        part->call = c->n_calls++;
        if (!(part->name = strdup(delta->text)) || !(part->call_id = strdup(delta->call_id)))
            refuse_for_memory(&c->generation->problem);
    }
    if (is_live(c) && c->generation->writer->open_part)
        c->generation->writer->open_part(c, part);
}

static void take_delta(Choice *c, const gander_delta *delta)
{
    PartKind kind = delta->kind == GANDER_DELTA_THOUGHT  ? PART_THOUGHT
                    : delta->kind == GANDER_DELTA_ANSWER ? PART_ANSWER
                                                         : PART_CALL;
    if (delta->kind == GANDER_DELTA_CALL || !c->n_parts || c->parts[c->n_parts - 1].kind != kind)
        open_part(c, kind, delta);
    if (delta->kind == GANDER_DELTA_CALL || c->generation->problem.kind)
        return;
    Part *part = &c->parts[c->n_parts - 1];
    text_buffer_add(&part->text, delta->text, delta->length);
    if (part->text.failed)
        refuse_for_memory(&c->generation->problem);
    if (kind == PART_THOUGHT)
        c->thought_tokens = choice_length(c) - c->n_prompt;
    if (is_live(c))
        c->generation->writer->extend_part(c, part, (Text){delta->text, delta->length});
}

void choice_read(Choice *c, const gander_piece *piece)
{
    if (piece) {
        text_buffer_add(&c->tokens, &piece->token, sizeof piece->token);
        if (c->tokens.failed)
            refuse_for_memory(&c->generation->problem);
        if (c->generation->has_logprobs)
            choice_score(c, piece);
        c->finish = piece->finish;
        c->stop = piece->stop;
    }
    gander_error err;
    if (c->turn && gander_turn_read(c->turn, piece, &err))
        refuse_for(&c->generation->problem, &err);
    for (const gander_delta *delta; c->turn && (delta = gander_turn_next(c->turn));)
        take_delta(c, delta);
    if (!c->turn && piece)
        take_delta(c, &(gander_delta){GANDER_DELTA_ANSWER, piece->text, piece->length});
    if (c->n_parts && (!piece || piece->finish)) {
        c->parts[c->n_parts - 1].is_cut = choice_is_cut(c);
        close_part(c);
    }
}

void choice_free(Choice *c)
{
    for (size_t i = 0; i < c->n_parts; i++) {
        text_buffer_free(&c->parts[i].text);
        free(c->parts[i].name);
        free(c->parts[i].call_id);
    }
    free(c->parts);
    text_buffer_free(&c->tokens);
    text_buffer_free(&c->scores);
    text_buffer_free(&c->echo);
    gander_turn_free(c->turn);
    gander_state_free(c->state);
}
