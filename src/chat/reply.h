/* Sorts a reply, as it streams, into the thought between <think> tags and the answer after it. */
#ifndef CHAT_REPLY_H
#define CHAT_REPLY_H

#include "gander/template.h"
#include "text/text.h"

typedef enum ReplyPart { PART_UNKNOWN, PART_THOUGHT, PART_ANSWER } ReplyPart;

/* A zeroed Reply is empty. */
typedef struct Reply {
    TextBuffer thought, answer;
    TextBuffer held; /* What may yet turn out to be a tag, or the white space around one. */
    ReplyPart part;
    bool skips_bracket, skips_space; /* Where the part begins. */
} Reply;

/* With `skips_space`, white space before the answer belongs to the format. */
Reply reply_after(const gander_prompt *prompt, bool skips_space);
gander_status reply_add(Reply *reply, Text text, bool is_last, gander_error *err);
void reply_free(Reply *reply);

bool is_thought_tag(Text text);

#endif
