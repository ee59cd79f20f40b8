/* cmocka, with the headers that it wants first. */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* For a call that takes `&err`. */
#define OK(call)                         \
    do {                                 \
        gander_error err;                \
        if ((call) != GANDER_OK)         \
            fail_msg("%s", err.message); \
    } while (0)

#endif
