/* Emulation cannot vouch for tensor cores, cuBLASLt or graphs. So each card runs a few small
 * launches on random numbers, with and without each of them, before a model relies on it. */
#include "backend/cuda/list.cuh"

namespace
{

/* No size fills its tile, and the scan has two chunks and a tail. */
constexpr uint32_t ROWS = 35, WIDTH = 64, OUTPUTS = 24, HEADS = 2, LATENT = 144, ROTATED = 16;
constexpr uint32_t ATTENDING_ROWS = 5, WIDE_ROWS = TILE_PAIRS + 3;
constexpr double MOST_ERROR = 1e-4; /* Squared and relative. Rounding gives 1e-7, and faults 1. */

struct Results {
    float product[ROWS * OUTPUTS], again[OUTPUTS * OUTPUTS], scan[ROWS * WIDTH],
        state[WIDTH * WIDTH];
    float quantised[WIDE_ROWS * OUTPUTS];
    float sums[2][ATTENDING_ROWS * HEADS * LATENT], softmax[2][ATTENDING_ROWS * HEADS * 2];
};

/* All that the launches touch. It goes to the card and back whole. */
struct Bench {
    alignas(16) Results results;
    alignas(16) float numbers[4][ROWS * WIDTH];
    alignas(16) float log_decays[ROWS * WIDTH];
    alignas(16) float small[WIDE_ROWS * WIDTH]; /* So that 8-bit codes weigh like the rest. */
    alignas(16) uint16_t halves[GPU_PAGE_TOKENS * (LATENT + ROTATED)];
    GpuRow rows[ROWS];
    GpuSpan spans[2]; /* All the rows, and the last few as a step of their own. */
    GpuRow attending[ATTENDING_ROWS];
    GpuAddress page;
};

constexpr size_t SCRATCH_BYTES = 128 << 10;

struct Pinned {
    Bench before;
    Results plain, fast;
};

struct Check {
    GpuDevice *device;
    Pinned *host;
    GpuAddress bench; /* On the card, followed by scratch memory. */

    GpuAddress at(const void *member) const
    {
        return bench + (uintptr_t(member) - uintptr_t(&host->before));
    }
};

void fill(const Check &c)
{
    Bench &b = c.host->before = {};
    uint32_t seed = 1;
    auto random = [&] { return float((seed = seed * 1664525 + 1013904223) >> 8) * 0x1p-23f - 1; };
    for (auto &operand : b.numbers)
        for (float &x : operand)
            x = random() / 4;
    for (float &x : b.log_decays)
        x = (random() - 1) / 8;
    for (float &x : b.small)
        x = random() / 256;
    for (uint16_t &x : b.halves)
        x = f16_from_float(random());
    for (uint32_t i = 0; i < ROWS; i++)
        b.rows[i] = {0, 0, i, i};
    for (uint32_t i = 0; i < ATTENDING_ROWS; i++)
        b.attending[i] = {0, 0, i, ROWS - ATTENDING_ROWS + i};
    b.page = c.at(b.halves);
    b.spans[0] = {c.at(b.results.state), 0, 0, 0, ROWS};
    b.spans[1] = {0, c.at(&b.page), 0, 0, ATTENDING_ROWS, ROWS - ATTENDING_ROWS};
}

GpuLaunch product(const Check &c, const float *x, uint32_t n_rows, uint32_t columns, float *out)
{
    GpuLaunch launch = {GPU_GEMM};
    GpuProduct &p = (launch.gemm = {}).product;
    p.matrix = {c.at(c.host->before.halves), 0, TYPE_F16, OUTPUTS, columns, 2 * columns};
    p.input.x = c.at(x), p.input.width = columns;
    p.out = c.at(out), p.out_width = OUTPUTS;
    p.parts = p.entries = 1;
    launch.gemm.n_rows = n_rows;
    return launch;
}

/* On the wider tiles. Any halves will do as Q8_0, since its scales lie at even bytes. */
GpuLaunch quantised_product(const Check &c)
{
    Bench &b = c.host->before;
    GpuLaunch launch = product(c, b.small, WIDE_ROWS, WIDTH, b.results.quantised);
    launch.gemm.product.matrix.type = TYPE_Q8_0;
    return launch;
}

GpuLaunch attention(const Check &c, uint32_t latent)
{
    const Bench &b = c.host->before;
    uint32_t key = latent ? LATENT : WIDTH, value = latent ? ROTATED : WIDTH;
    GpuLaunch launch = {GPU_ATTEND_TILED};
    launch.attend = {
        {c.at(b.attending), c.at(&b.spans[1]), ATTENDING_ROWS, 1, ATTENDING_ROWS},
        {0, TYPE_F16, 1, key, value, 2 * key, 2 * value, 2 * (key + value), latent, 0, 1},
        c.at(b.numbers[0]),
        c.at(b.numbers[1]),
        c.at(b.results.sums[latent]),
        c.at(b.results.softmax[latent]),
        HEADS,
        1,
        0,
        GPU_PAGE_TOKENS,
        1};
    return launch;
}

GpuLaunch scan(const Check &c)
{
    const Bench &b = c.host->before;
    GpuLaunch launch = {GPU_SCAN_CHUNKED};
    launch.scan = {{c.at(b.rows), c.at(b.spans), ROWS, 1, ROWS},
                   {c.at(b.numbers[0]), c.at(b.log_decays), c.at(b.numbers[1]), c.at(b.numbers[2]),
                    c.at(b.numbers[0]), c.at(b.numbers[3])},
                   c.at(b.results.scan),
                   GPU_OP_WKV7,
                   1,
                   1,
                   WIDTH,
                   WIDTH};
    return launch;
}

GpuLaunch copy(GpuAddress to, GpuAddress from, size_t bytes)
{
    GpuLaunch launch = {GPU_COPY};
    launch.copy = {to, from, bytes};
    return launch;
}

/* The second product reads the first, so it shows whether kernels that overlap wait. */
cudaError_t compute(const Check &c, bool Paths::*tested, bool fast, Results *results)
{
    Bench &b = c.host->before;
    GpuLaunch launches[5] = {copy(c.bench, uintptr_t(&b), sizeof b)};
    size_t n = 1;
    if (tested == &Paths::chunks) {
        launches[n++] = scan(c);
    } else if (tested == &Paths::tensor_attention) {
        launches[n++] = attention(c, 0);
        launches[n++] = attention(c, 1);
    } else {
        launches[n++] = product(c, b.numbers[0], ROWS, WIDTH, b.results.product);
        launches[n++] = product(c, b.results.product, OUTPUTS, OUTPUTS, b.results.again);
        if (tested == &Paths::tensor_gemm || tested == &Paths::cublas)
            launches[n++] = quantised_product(c);
    }
    launches[n++] = copy(uintptr_t(results), c.at(&b.results), sizeof *results);
    for (GpuLaunch &launch : launches)
        launch.scratch = c.bench + sizeof b;
    memset(results, 0, sizeof *results);

    /* Each is tried along with those that have passed, as it will be used. */
    GpuDevice device = *c.device;
    device.cublas_from = 1;
    if (fast)
        device.paths.*tested = true;
    else
        device.paths = {};
    GpuList list = {nullptr, launches, n};
    cudaError_t error = device.paths.graphs ? capture(&device, &list) : cudaSuccess;
    if (!error)
        error = run_list(&device, list);
    if (list.graph)
        cudaGraphExecDestroy(list.graph);
    return error;
}

bool agree(const Results &fast, const Results &plain)
{
    const float *got = reinterpret_cast<const float *>(&fast);
    const float *want = reinterpret_cast<const float *>(&plain);
    double error = 0, signal = 0;
    for (size_t i = 0; i < sizeof fast / sizeof *got; i++) {
        error += double(got[i] - want[i]) * (got[i] - want[i]);
        signal += double(want[i]) * want[i];
    }
    return error < MOST_ERROR * signal;
}

void report(char (&notice)[sizeof GpuInfo::notice], const char *name)
{
    size_t length = strlen(notice);
    snprintf(notice + length, sizeof notice - length, "%s%s",
             length ? ", "
                    : "these failed their check on this card and are turned off (please "
                      "report it with the output of `make gpu-check`): ",
             name);
}

} // namespace

size_t check_bytes()
{
    return sizeof(Bench) + SCRATCH_BYTES;
}

cudaError_t check_paths(GpuDevice *device, GpuInfo *info, const char **fatal)
{
    void *bench = nullptr, *host = nullptr;
    cudaError_t error = cudaMalloc(&bench, check_bytes());
    if (!error)
        error = cudaHostAlloc(&host, sizeof(Pinned), cudaHostAllocDefault);
    Check c = {device, static_cast<Pinned *>(host), uintptr_t(bench)};
    if (!error)
        fill(c);
    Paths wanted = device->paths;
    device->paths = {wanted.int8}; /* This needs no more of a card than the plain kernels do. */
    for (const PathName &path : PATH_NAMES) {
        wanted.cublas &= path.field != &Paths::cublas || device->paths.tensor_gemm;
        if (error || wanted.*path.field == device->paths.*path.field)
            continue;
        if ((error = compute(c, path.field, false, &c.host->plain)))
            break;
        if (!compute(c, path.field, true, &c.host->fast) && agree(c.host->fast, c.host->plain))
            device->paths.*path.field = true;
        else if ((error = cudaStreamSynchronize(device->stream)))
            *fatal = path.name;
        else
            report(info->notice, path.name);
    }
    cudaFreeHost(host);
    cudaFree(bench);
    return error;
}
