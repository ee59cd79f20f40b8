#ifndef TESTS_GPU_LARGE_CASES_H
#define TESTS_GPU_LARGE_CASES_H

#include "check.h"

void check_large_cases(Check *c);

#endif
