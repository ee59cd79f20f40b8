#include "chat/templates/rwkv.h"

#include "text/unicode.h"

/* The last ">" is left out, as in training, where it often shares a token with what follows. */
const char rwkv_template[] = "{{ bos_token }}"
                             "{% for message in messages %}"
                             "{% set text = message.content or '' %}"
                             "{% if message.role == 'assistant' %}"
                             "Assistant: {{ text.rpartition('</think>')[2] | trim }}"
                             "{% elif message.role == 'tool' %}"
                             "User: Function output:\n{{ text }}"
                             "{% else %}"
                             "{{ 'User' if message.role == 'user' else 'System' }}: {{ text }}"
                             "{% endif %}"
                             "{{ '\\n\\n' }}"
                             "{% endfor %}"
                             "{% if add_generation_prompt %}"
                             "Assistant:"
                             "{% if enable_thinking is defined %}"
                             "{{ ' <think' if enable_thinking else ' <think>\\n</think' }}"
                             "{% endif %}"
                             "{% endif %}";

/* A blank line alone would also cut a reply after its first paragraph. */
const char *const rwkv_stops[] = {"\n\nUser:", "\n\nSystem:", "\n\nAssistant:"};

static bool is_line_break(char c)
{
    return c == '\n' || c == '\r';
}

static gander_status tidy(json_object *content, bool keeps_blank_lines, gander_error *err)
{
    Text text = {json_object_get_string(content), (size_t)json_object_get_string_len(content)};
    text = text_trim_end(text_trim_start(text));
    TextBuffer tidied = {0};
    for (size_t i = 0; i < text.length; i++) {
        if (keeps_blank_lines || !is_line_break(text.bytes[i]))
            text_buffer_append_byte(&tidied, (uint8_t)text.bytes[i]);
        else if (!is_line_break(text.bytes[i - 1])) /* The first byte is no space. */
            text_buffer_append_byte(&tidied, '\n');
    }
    text = text_buffer_view(&tidied);
    bool done = !tidied.failed && json_object_set_string_len(content, text.bytes, (int)text.length);
    free(tidied.bytes);
    return done ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status rwkv_tidy_messages(json_object *messages, gander_error *err)
{
    for (size_t i = 0; messages && i < json_object_array_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        const char *role = json_member_string(message, "role");
        json_object *content = json_member_of_type(message, "content", json_type_string);
        if (content)
            TRY(tidy(content, role && strcmp(role, "assistant") == 0, err));
    }
    return GANDER_OK;
}
