/* An elastic pod's allocation past its limit is held while the grant grows. The caller holds the library's mutex. */
#pragma once
#include <stdbool.h>

#include "driver.h"

/* One allocation's wait. It starts as all zeros. */
struct hold {
    int card;
    u64 need_kib;           /* the limit that it needs, or 0 while it is not held */
    u32 refusals, promises; /* the plugin's counts, as last seen */
    int64_t answered_at_ns;
    const char *refusal; /* why it has ended without room, unless that is the maximum */
};

/* Asks for a limit of `need_kib` and naps. False once the allocation must be refused. */
bool keep_holding(struct hold *hold, int card, u64 need_kib);

void end_hold(struct hold *hold);

/* The coarse clock, which is read without a system call. */
int64_t now_ns(void);
enum { SECOND_NS = 1000 * 1000 * 1000 };
