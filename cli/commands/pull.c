#include "cli.h"

static int pull(const Arguments *a)
{
    gander_pull_options options = {.size = sizeof options, .progress = progress_bar()};
    char *path;
    CHECK_CALL(gander_pull, a->model, &options, &path);
    erase_progress();
    puts(path);
    gander_free(path);
    return 0;
}

const Command pull_command = {
    "pull",
    "MODEL",
    "Download or update a model, and print where it is",
    "Files go to the Hugging Face cache. HF_HOME, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE apply.\n"
    "An interrupted download resumes.",
    "  gander pull HuggingFaceTB/SmolLM2-135M-Instruct\n"
    "  gander pull org/repo-GGUF:Q8_0\n"
    "  gander pull hf.co/org/repo@v1",
    0,
    pull,
};
