/* Every architecture on AMX, with its instructions emulated. That is slow, so this takes only as
 * many weight types as reach each kernel that the others would. */
#define ONLY_ISA "amx"
#define ONLY_TYPES "F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_1"
#include "test_matrix.c" /* NOLINT(bugprone-suspicious-include) */
