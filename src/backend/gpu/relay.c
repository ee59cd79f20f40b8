/* Running a step on a team: its members take turns, each with its share of the plan. */
#include "backend/gpu/program.h"
#include "backend/gpu/shares.h"

typedef struct Runner {
    GpuProgram gpu;
    Program *host;
} Runner;

typedef struct Crew {
    Shares shares;
    Runner runners[MAX_LISTED + 1];
} Crew;

typedef struct Relay {
    Program base;
    Crew crews[TEAM_COUNT];
    Crew *crew;  /* The latest step's. */
    Batch batch; /* The step's, but that its taps come here first. */
} Relay;

static gander_status compile_crew(const Spread *spread, const Team *team, const Plan *whole,
                                  Crew *crew, gander_error *err)
{
    TRY(share_plan(team, whole, &crew->shares, err));
    for (size_t i = 0; i < team->n_members; i++) {
        Plan *plan = &crew->shares.plans[i];
        Runner *runner = &crew->runners[i];
        if (plan->n_ops && team->members[i].gpu)
            TRY(gpu_program_init(&runner->gpu, &team->members[i].holding, plan, err));
        else if (plan->n_ops)
            TRY(spread->host.backend->compile(&spread->host, plan, &runner->host, err));
    }
    return GANDER_OK;
}

gander_status relay_compile(const Device *device, Plan *plan, Program **out, gander_error *err)
{
    const Spread *spread = device->spread;
    Relay *relay = mem_alloc(1, sizeof *relay);
    if (!relay)
        return FAIL_MEMORY(err);
    *out = &relay->base;
    relay->base = (Program){.device = device, .plan = plan};
    for (size_t i = 0; i < spread->n_teams; i++)
        TRY(compile_crew(spread, &spread->teams[i], plan, &relay->crews[i], err));
    return GANDER_OK;
}

void relay_release(Program *base)
{
    Relay *relay = (Relay *)base;
    for (Crew *crew = relay->crews; crew < relay->crews + TEAM_COUNT; crew++) {
        for (size_t i = 0; i < COUNT_OF(crew->runners); i++) {
            gpu_program_free(&crew->runners[i].gpu);
            program_free(crew->runners[i].host);
        }
        shares_free(&crew->shares);
    }
    free(relay);
}

static size_t floats_of(const Relay *relay, Value x)
{
    const ValueInfo *value = &relay->base.plan->values[x];
    return relay->batch.rows[value->rows].count * value->width;
}

static bool on_tap(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const Relay *relay = context;
    if (tap->tap.probe != CROSSING)
        return relay->base.batch->on_tap(relay->base.batch->context, tap, values);
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        Value x = tap->tap.values[i] ? tap->tap.values[i] : tap->out[i];
        float *parcel = relay->crew->shares.parcels[x].rows;
        if (floats_of(relay, x))
            memcpy(tap->tap.values[i] ? parcel : values[i], tap->tap.values[i] ? values[i] : parcel,
                   floats_of(relay, x) * sizeof *parcel);
    }
    return true;
}

static gander_status prepare(Relay *relay, gander_error *err)
{
    const Spread *spread = relay->base.device->spread;
    Batch *batch = &relay->batch;
    *batch = *relay->base.batch;
    batch->on_tap = on_tap;
    batch->context = relay;
    TeamKind team = team_for(spread, batch->prefills);
    Crew *crew = relay->crew = &relay->crews[team];
    for (Value x = 0; spread->teams[team].n_members > 1 && x < crew->shares.n_parcels; x++) {
        Parcel *parcel = &crew->shares.parcels[x];
        if (parcel->crosses && !RESERVE(parcel->rows, parcel->capacity, floats_of(relay, x)))
            return FAIL_MEMORY(err);
    }
    TRY(hand_over(spread, team, batch, err));
    size_t rows[ROW_SET_COUNT] = {batch->rows[ROWS_ALL].count, batch->rows[ROWS_WANTED].count};
    for (Runner *r = crew->runners; r < crew->runners + COUNT_OF(crew->runners); r++) {
        if (r->gpu.gpu)
            TRY(gpu_program_prepare(&r->gpu, batch, err));
        if (r->host)
            TRY(program_reserve(r->host, rows, err));
    }
    return GANDER_OK;
}

static gander_status take_turn(Relay *relay, const Turn *turn, gander_error *err)
{
    Runner *runner = &relay->crew->runners[turn->member];
    Program *host = runner->host;
    if (!host)
        return gpu_program_run(&runner->gpu, turn->end_op, err);
    host->batch = &relay->batch;
    host->first_op = turn->first_op;
    host->ops_left_out = host->plan->n_ops - turn->end_op;
    return host->device->backend->run(host) ? GANDER_OK : GANDER_ERROR_CANCELLED;
}

bool relay_run(Program *base)
{
    Relay *relay = (Relay *)base;
    gander_error why;
    gander_status status = prepare(relay, &why);
    base->changed_nothing = status != GANDER_OK;
    const Span *spans = base->batch->rows[ROWS_ALL].spans;
    for (size_t i = 0; status == GANDER_OK && i < base->batch->n_spans; i++)
        if (spans[i].slot)
            spread_forget_logits(base->device->spread, spans[i].slot);
    for (size_t i = 0; status == GANDER_OK && i < relay->crew->shares.n_turns; i++)
        status = take_turn(relay, &relay->crew->shares.turns[i], &why);
    base->failure.status = GANDER_OK;
    if (status != GANDER_OK && status != GANDER_ERROR_CANCELLED)
        base->failure = why;
    return status == GANDER_OK;
}

const float *relay_logits(const Program *base, size_t wanted_row)
{
    const Crew *crew = ((const Relay *)base)->crew;
    size_t member = 0;
    while (!crew->shares.plans[member].logits)
        member++;
    const Runner *runner = &crew->runners[member];
    return runner->host ? runner->host->device->backend->logits(runner->host, wanted_row)
                        : gpu_program_logits(&runner->gpu, wanted_row);
}
