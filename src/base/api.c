/* The parts of the public API that belong to no other file. */
#include "gander/gander.h"

#include <stdlib.h>

/* A struct's `size` tells which fields a program knows only if every new field makes it larger. So
 * none may end in padding of the compiler's, where a new flag would fit, and where an older program
 * may have left anything. Add a field after the last, then a new `padding` if this asks for one. */
#define ENDS_WITH(type, last)                                                        \
    _Static_assert(offsetof(type, last) + sizeof(((type *)0)->last) == sizeof(type), \
                   #type " must end with " #last ", and no padding after it")

/* NOLINTBEGIN(bugprone-sizeof-expression): some of the fields are pointers. */
ENDS_WITH(gander_chat_options, tools);
ENDS_WITH(gander_reply_options, n_images);
ENDS_WITH(gander_counts, refusals);
ENDS_WITH(gander_convert_options, mmproj);
ENDS_WITH(gander_dummy_options, progress);
ENDS_WITH(gander_embedding_options, normalize);
ENDS_WITH(gander_generate_options, format);
ENDS_WITH(gander_selection, padding);
ENDS_WITH(gander_hook_options, padding);
ENDS_WITH(gander_recording_options, n_tokens);
ENDS_WITH(gander_record_target, heads);
ENDS_WITH(gander_pull_options, padding);
ENDS_WITH(gander_model_options, image_max_pixels);
ENDS_WITH(gander_limits, instructions);
ENDS_WITH(gander_input, n_images);
ENDS_WITH(gander_sampling, xtc_threshold);
ENDS_WITH(gander_scheduler_options, forced_acceptance);
ENDS_WITH(gander_request, n_images);
ENDS_WITH(gander_scheduler_stats, encoded_images);
ENDS_WITH(gander_template_options, max_output);
ENDS_WITH(gander_variables, time);
ENDS_WITH(gander_turn_options, user);
ENDS_WITH(gander_vjp_options, progress);
/* NOLINTEND(bugprone-sizeof-expression) */

const char *gander_version(void)
{
    return GANDER_VERSION;
}

void gander_free(void *memory)
{
    free(memory);
}
