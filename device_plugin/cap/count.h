/* What the pod's processes use of each card, and what else they tell the plugin. Sizes are KiB. The caller holds the
 * library's mutex. */
#pragma once
#include <stdbool.h>

#include "driver.h"

/* A card is its place in the grant, or one of these. */
enum { OTHER_CARD = -1, EVERY_CARD = -2 };

int card_with_uuid(const char *uuid);

static inline u64 kib_of(u64 bytes) { return bytes / 1024 + (bytes % 1024 != 0); }

/* Adds to this process's use, unless the pod would then be over its limit. A refusal is explained on stderr.
 * In a parked pod it does not fail but waits, which wakes the pod. In an elastic one it waits for the grant to grow. */
bool charge(int card, u64 kib);
/* Changes a charge that was made, whatever the limit. An allocation calls it once its real size is known. */
void recharge(int card, u64 from_kib, u64 to_kib);

/* Shows the plugin, or stops showing it, that a held allocation needs this limit. */
void mark_need(int card, u64 kib, bool is_needed);

/* The card as the pod should see it. False if it is not the pod's. */
bool card_figures(int card, u64 *size_kib, u64 *free_kib);

/* The first is the sign to wake. Each of the others keeps the pod from being parked. */
enum flag {
    NO_FLAG,
    A_CALL_WAITS,
    HAS_MANAGED_MEMORY,
    SHARES_MEMORY,
    HAS_DRIVER_HOST_MEMORY,
    CALLS_ARE_UNSEEN,
    HAS_UNFINISHED_ALLOCATION,
    FLAGS
};

/* A flag is up while the changes to it add up to more than zero. */
void change_flag(enum flag flag, int change);

bool is_up(enum flag flag);

/* Gives the sign to wake meanwhile, and lets other threads have the mutex. */
void wait_until_awake(void);

/* Lets the plugin find this process's id, should the program have made it lose the lock that tells that. */
void renew_name(void);

/* For the child of a fork, which is to keep none of its parent's locks. */
void forget_count(void);
