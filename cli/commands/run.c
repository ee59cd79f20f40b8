#include "cli.h"

typedef struct Reply {
    const Arguments *arguments;
    const Sequence *sequence;
    int status;
    gander_usage usage;
    gander_state *state;
    JsonReply whole; /* For --json. */
    size_t n_tokens;
    gander_finish finish;
} Reply;

static int show_piece(Reply *reply, const gander_piece *piece)
{
    const Arguments *a = reply->arguments;
    if (a->json)
        return json_reply_add(&reply->whole, piece) ? 0 : out_of_memory();
    if (gander_model_tokenizer(reply->sequence->model, NULL))
        print_text(stdout, piece->text, piece->length);
    else
        printf("%s%d", reply->n_tokens ? "," : "", piece->token);
    return flush_output();
}

static void show_progress(const Reply *reply)
{
    const Arguments *a = reply->arguments;
    const gander_usage *usage = &reply->usage;
    gander_progress bar = progress_bar();
    bar.report(bar.user, "reading the prompt", usage->read_tokens, usage->prompt_tokens);
    if (usage->read_tokens == usage->prompt_tokens && !a->json && a->prompt &&
        !gander_model_describe(reply->sequence->model)->has_encoder &&
        is_terminal(stdout)) { /* So that the prompt and the reply read as one text. */
        fputs("\033[2m", stdout);
        print_text(stdout, reply->sequence->prompt.text, reply->sequence->prompt.length);
        fputs("\033[0m", stdout);
    }
}

static bool listen(void *user, const gander_event *event)
{
    Reply *reply = user;
    reply->usage = *event->usage;
    if (event->kind == GANDER_EVENT_PROGRESS) {
        show_progress(reply);
    } else if (event->kind == GANDER_EVENT_TOKEN) {
        reply->finish = event->piece->finish;
        reply->status = show_piece(reply, event->piece);
        reply->n_tokens += !reply->status;
    } else if (event->kind == GANDER_EVENT_END) {
        reply->state = event->state;
        bool has_begun = reply->n_tokens > 0; /* Then an interrupted reply is still shown. */
        if (event->error && !reply->status &&
            !(has_begun && event->error->status == GANDER_ERROR_CANCELLED))
            reply->status = report(event->error);
    }
    return !reply->status && !interrupted();
}

static int save(const Arguments *a, const Reply *reply)
{
    size_t given = gander_state_position(reply->sequence->state) + reply->usage.prompt_tokens;
    if (gander_state_position(reply->state) < given + reply->n_tokens)
        warning("the context is full, so %s lacks the last token", a->save_state);
    return save_state(a, reply->state);
}

static int conclude(const Arguments *a, const Reply *reply)
{
    const gander_usage *usage = &reply->usage;
    if (a->json) {
        putchar('{');
        CHECK(json_reply_print(&reply->whole, usage->prompt_tokens));
        printf(", \"drafted_tokens\": %zu, \"accepted_tokens\": %zu", usage->drafted_tokens,
               usage->accepted_tokens);
        if (a->images.count)
            printf(", \"encoded_images\": %zu",
                   reply->sequence->tower ? a->images.count : usage->encoded_images);
        putchar('}');
    }
    putchar('\n');
    CHECK(flush_output());
    if (reply->state)
        CHECK(save(a, reply));
    if (!reply->finish)
        return failure("interrupted");
    if (reply->finish == GANDER_FINISH_CONTEXT)
        fprintf(stderr, "[the context is full; --context raises it%s]\n",
                gander_model_describe(reply->sequence->model)->has_encoder
                    ? ""
                    : ", and --context-shift goes on");
    if (is_terminal(stderr) && reply->n_tokens > 1)
        fprintf(stderr,
                "[prompt: %zu tokens, %.1f/s; reply: %zu tokens, %.1f/s, %zu of them drafted]\n",
                usage->prompt_tokens, (double)usage->prompt_tokens / usage->prompt_seconds,
                reply->n_tokens, (double)(reply->n_tokens - 1) / usage->reply_seconds,
                usage->accepted_tokens);
    return 0;
}

static int generate(const Arguments *a, const Sequence *s, const gander_sampling *sampling,
                    const gander_grammar *grammar)
{
    gander_generate_options options = generate_options(a, sampling, RUN_TOKENS);
    options.logprobs = a->json;
    options.grammar = grammar;
    Reply reply = {a, s, .finish = a->n_tokens == 0 ? GANDER_FINISH_LENGTH : GANDER_FINISH_NONE};
    reply.whole.finish = reply.finish;
    gander_request request = {
        .size = sizeof request,
        .tokens = s->prompt.tokens,
        .n_tokens = s->prompt.n_tokens,
        .generate = &options,
        .listener = listen,
        .user = &reply,
        .start = a->load_state ? s->state : NULL,
        .prompt_only = a->n_tokens == 0,
        .keep_state = a->save_state,
        .images = (const gander_image *const *)s->images,
        .n_images = s->n_images,
    };
    gander_scheduler_options alone = {sizeof alone, .no_cache = true};
    gander_scheduler *scheduler;
    gander_error err;
    if (gander_scheduler_create(s->runner, &alone, &scheduler, &err) ||
        gander_scheduler_submit(scheduler, &request, NULL, &err))
        reply.status = report(&err);
    while (!reply.status && gander_scheduler_step(scheduler))
        continue;
    gander_scheduler_free(scheduler);
    int status = reply.status ? reply.status : conclude(a, &reply);
    gander_state_free(reply.state);
    json_reply_free(&reply.whole);
    return status;
}

static int run(const Arguments *a)
{
    if (is_batch(a) && a->images.count)
        return usage_error(a->command, "--image is for one prompt; a batch's chats hold their own");
    if (is_batch(a))
        return run_batch(a);
    if (a->chat_template || a->think)
        return usage_error(a->command,
                           "--think and --chat-template are for the chats of a --batch");
    ParsedSampling parsed;
    Prompt schema;
    gander_grammar *grammar;
    CHECK(parse_sampling(a, &parsed));
    CHECK(read_schema(a, &schema, &grammar));
    Sequence s;
    int status = sequence_open(a, GANDER_TOKENIZER_WANTED, &s);
    for (size_t i = 0; !status && s.tower && i < s.n_images; i++)
        status = image_encode(&s, i);
    if (!status) {
        gander_sampling sampling = choose_sampling(a, &parsed, s.model);
        status = generate(a, &s, &sampling, grammar);
    }
    sequence_close(&s);
    gander_grammar_free(grammar);
    return status;
}

const Command run_command = {
    "run",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3 | --batch FILE) [OPTIONS]",
    "Continue a text, with no chat template",
    "Sampling follows the model's own files unless set here; `gander info` shows how.\n"
    "--json prints the new tokens, their log-probabilities and the text.",
    "  gander run fla-hub/rwkv7-0.4B-g1 -p \"The goose is\" --type q8_0\n"
    "  gander run model.gguf -f story.txt -n 500 --temperature 0.8 --seed 1\n"
    "  gander run Qwen/Qwen3.5-0.8B --image goose.jpg -p \"This is a picture of\"\n"
    "  gander run model.gguf --batch prompts.jsonl -o results.jsonl\n"
    "  gander run model.gguf -p \"I feel\" --edit blocks.9.hook_resid_post:times=4:add=joy.npy\n"
    "  gander run model.pth --tokens 1,2,3 -n 8 --temperature 0 --json",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON |
        TAKES_SAMPLING | TAKES_IMAGES | FOR_RUN,
    run,
};
