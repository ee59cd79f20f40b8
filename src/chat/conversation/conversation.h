/* A chat request, whichever API it came by: its messages, its tools, and what it demands of the
 * reply. All that follows works on this, and never looks at the request's JSON again. */
#ifndef CHAT_CONVERSATION_CONVERSATION_H
#define CHAT_CONVERSATION_CONVERSATION_H

#include "chat/templates/effort.h"
#include "chat/tools/call_syntax.h"
#include "gander/turn.h"

#include <time.h>

typedef enum Role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL, N_ROLES } Role;

#define ROLE_NAMES "system", "user", "assistant", "tool"

/* This byte stands for an image in a message's content. UTF-8 has no such byte, so no request can
 * hold it. */
#define IMAGE_MARK "\xfa"

typedef struct Message {
    Role role;
    Text content;
    Text thought, name, call_id; /* Those that the message lacks have NULL bytes. */
    ToolCall *calls;
    size_t n_calls;
    size_t first_image, n_images; /* Among the conversation's. */
} Message;

typedef struct ImagePart {
    const char *name;    /* For errors, as in "image 2 (messages[3].content[1])". */
    Text base64;         /* Of its file, unless the program gave the image itself. */
    gander_image *image; /* NULL until it is loaded. */
    const char *note;    /* If it is set, this is to take the image's place. */
} ImagePart;

/* A place in a conversation: a byte of a message's content, or else the end of a tool. */
typedef struct Place {
    size_t index, offset;
    bool is_tool;
} Place;

enum { MAX_BREAKPOINTS = 4 };

#define ALL_THINKING_TURNS SIZE_MAX

/* A zeroed Conversation is empty. */
typedef struct Conversation {
    Message *messages; /* Only the first can be a system message. */
    size_t n_messages;
    bool continues; /* The reply goes on from the last message, which is the assistant's. */
    /* Where the client expects later prompts to part from this one: its last "cache_control"s. */
    Place breakpoints[MAX_BREAKPOINTS];
    size_t n_breakpoints;

    const gander_model *model; /* As in gander_turn_options. */
    ImagePart *images;
    size_t n_images, images_capacity;

    const char *style; /* A sentence for the system message about the reply's length, or NULL. */
    size_t context, reply_tokens; /* As in gander_turn_options. */
    bool truncates;               /* Its oldest messages may be dropped to fit the context. */

    ToolList tools;                         /* All that the prompt describes. */
    ToolList callable;                      /* Those that the reply may call. */
    const gander_tool_identity *identities; /* What the request called each of `tools`. */
    bool must_call, single_call;
    bool wants_json;
    json_object *schema; /* Of that JSON. NULL stands for any object. */
    Text regex, gbnf;    /* What the answer must match instead. Absent ones have NULL bytes. */

    gander_thinking thinking;
    size_t thinking_budget; /* The most tokens in the reply's thought; 0 for no limit. */
    Effort effort;
    /* How many last turns the prompt has the thoughts of. With 0, the template decides. */
    size_t thinking_turns;
    json_object *variables; /* More variables for the template, or NULL. */
    time_t now;             /* What the template is told the time is. */

    json_object *request; /* These own all that the fields above point to. */
    json_object **parsed;
    size_t n_parsed, parsed_capacity;
    Arena arena;
} Conversation;

/* Reads the request of `options`. The caller frees `out`, even after a failure. */
gander_status conversation_read(const gander_turn_options *options, Conversation *out,
                                gander_error *err);

/* Reads only the constraint on the reply, from a request that need have no messages. */
gander_status conversation_read_constraint(const gander_turn_options *options, Conversation *out,
                                           gander_error *err);
void conversation_free(Conversation *conversation);

#endif
