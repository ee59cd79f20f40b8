/* What chunks.comp leaves for scan.comp. With S for the state before a chunk, its token t has
 *
 *     recalled_t = RECALLED_t + S^T PROBES_t
 *     y_t        = what `out` holds + S^T QUERIES_t
 *
 * and the state after it is diag(DECAY) S + the sum of RESTORES_t recalled_t^T + KEYS_t v_t^T. */

const uint PROBES = 0, QUERIES = 1, RESTORES = 2, KEYS = 3, DECAY = 4; /* The last has one row. */
const uint KEY_PITCH = KEY_LANES * LANE_KEYS;

uint value_pitch(GpuScan s)
{
    return divide_up(s.value_size, 4) * 4;
}

/* Only whole chunks are taken, so the row at which one begins, over CHUNK, numbers it. */
uint64_t chunk_at(GpuScan s, uint first_row, uint head)
{
    uint floats = (DECAY * CHUNK + 1) * KEY_PITCH + CHUNK * value_pitch(s);
    return place(push.scratch, first_row / CHUNK * s.heads + head, floats, 0);
}

uint64_t keyed_row(uint64_t chunk, uint table, uint t)
{
    return place(chunk, table * CHUNK + t, KEY_PITCH, 0);
}

uint64_t recalled_row(GpuScan s, uint64_t chunk, uint t)
{
    return place(keyed_row(chunk, DECAY, 1), t, value_pitch(s), 0);
}
