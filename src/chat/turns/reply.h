/* Sorts a reply, as it streams, into the thought between its tags, the answer after it, and
 * tool calls. What comes of it does not depend on how the text is divided. */
#ifndef CHAT_TURNS_REPLY_H
#define CHAT_TURNS_REPLY_H

#include "chat/tools/call_parser.h"
#include "gander/template.h"
#include "generate/sections.h"

typedef enum ReplyPart { PART_UNKNOWN, PART_THOUGHT, PART_ANSWER } ReplyPart;

/* A zeroed Reply is empty. */
typedef struct Reply {
    TextBuffer thought, answer;
    /* Where the rules stream calls, the last may be partial, and any may have proved broken after
     * it was listed. The text of a broken one is in the answer. */
    CallList calls;
    bool has_whole_call;
    size_t after_call; /* The answer's length at the latest whole call. */
    CallContext context;
    size_t n_backticks;     /* That the answer ends with. */
    const CallRules *rules; /* NULL if the syntax of calls is text like any other. */
    TextBuffer held;  /* What may yet turn out to be a tag or a call, or the white space around. */
    size_t next_scan; /* The length of `held` at which it is read again. */
    ReplyPart part;
    ThoughtTags thought_tags;
    bool skips_bracket; /* A leading ">" is dropped, as it ends the prompt's unfinished tag. */
    bool skips_space;   /* White space at the start of the part is dropped. */
} Reply;

/* With `skips_space`, white space before the answer belongs to the format. */
Reply reply_after(const gander_prompt *prompt, bool skips_space);
gander_status reply_add(Reply *reply, Text text, TextEnd end, gander_error *err);
void reply_free(Reply *reply);

/* Whether a special token with this spelling is part of a thought's tags. */
bool is_thought_marker(ThoughtTags tags, Text spelling);

#endif
