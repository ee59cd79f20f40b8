/* The grammar of a request that is no chat. */
#include "chat/conversation/conversation.h"

#include "base/json_write.h"

static gander_status compile(const Conversation *c, gander_grammar **out, gander_error *err)
{
    if (c->regex.bytes)
        return gander_grammar_from_regex(c->regex.bytes, c->regex.length, out, err);
    if (c->gbnf.bytes)
        return gander_grammar_from_gbnf(c->gbnf.bytes, c->gbnf.length, out, err);
    if (!c->wants_json)
        return GANDER_OK;
    TextBuffer schema = {0};
    if (c->schema)
        json_write(&schema, c->schema);
    else
        json_printf(&schema, "{'type': 'object'}");
    gander_status status = text_buffer_status(&schema, err);
    if (status == GANDER_OK)
        status = gander_grammar_from_schema(schema.bytes, schema.length, out, err);
    text_buffer_free(&schema);
    return status;
}

gander_status gander_request_grammar(const gander_turn_options *options, gander_grammar **out,
                                     gander_error *err)
{
    *out = NULL;
    gander_turn_options o;
    TRY(options_read(&o, sizeof o, options, err));
    Conversation c;
    gander_status status = conversation_read_constraint(&o, &c, err);
    if (status == GANDER_OK)
        status = compile(&c, out, err);
    conversation_free(&c);
    return status;
}
