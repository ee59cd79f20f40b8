/* What OpenAI's APIs share. */
#ifndef SERVER_APIS_OPENAI_H
#define SERVER_APIS_OPENAI_H

#include "generation.h"
#include "tokens.h"

Settings openai_read_settings(Exchange *x, Routes route);
void openai_read_generation(Generation *generation);

/* Writes an object of that type as far as the opening bracket of "choices". */
void openai_open(Generation *generation, const char *object);
void openai_close_whole(Generation *generation);

/* The same for an event with one choice, which is left open after its index. */
void openai_open_chunk(Choice *choice, const char *object);
void openai_close_chunk(Choice *choice, bool is_last);

/* Closes a choice. It lists the tokens that are not yet written, and counts them as written. */
void openai_close_choice(Choice *choice, bool is_last);

void openai_end(Generation *generation, const char *object);
void openai_fail(Generation *generation);

/* A token's text as a JSON string, which spells out the bytes of part of a character. */
void openai_write_token(Generation *generation, int32_t token);
void openai_write_logprob(Generation *generation, float logprob);

/* The tool that a part calls, as the request defined it. Any other part gives a function. */
gander_tool_identity openai_tool_of(const Choice *choice, const Part *part);

bool is_json_object(Text text);

/* The text that a call gives a custom tool, as a JSON string. */
void openai_write_custom_input(TextBuffer *out, const Part *part);

#endif
