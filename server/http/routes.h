/* The routes. Each has answered its exchange by the time that it returns. */
#ifndef SERVER_HTTP_ROUTES_H
#define SERVER_HTTP_ROUTES_H

#include "exchange.h"

void route_request(struct evhttp_request *request, void *server);

Handler serve_chat, serve_completions, serve_responses, serve_messages, serve_count_tokens;
Handler serve_input_tokens, serve_stored_response, serve_delete_response;
Handler serve_embeddings;
Handler serve_tokenize, serve_detokenize, serve_tokenizer_info;
Handler serve_models, serve_model, serve_health, serve_metrics;
Handler serve_states, serve_upload, serve_export, serve_delete;
Handler serve_page;

#endif
