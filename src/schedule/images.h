/* Getting the requests' images encoded, a little in each step, so that replies go on meanwhile. */
#ifndef SCHEDULE_IMAGES_H
#define SCHEDULE_IMAGES_H

#include "schedule/running.h"

/* Gives each running request the embeddings that its prefill needs next, as far as the cache has
 * them. Then it runs the tower for about `seconds`, and at least for one chunk. It returns
 * false if the tower's GPU is so full that the newest request must wait in host memory. */
bool encode_images(Running *running, double seconds);

/* How many of its next `most` tokens a request can be fed with the embeddings that it has. */
size_t tokens_with_embeddings(const Request *r, size_t most);

/* Gives an input the images of its tokens, which are the request's next. */
void add_input_images(const Request *r, gander_input *input);

/* Abandons the image that is in the tower, which frees its memory. Returns whether there was one.
 */
bool stop_encoding(Running *running);

/* The same, if it is this request's. */
void stop_encoding_for(Running *running, const Request *r);

#endif
