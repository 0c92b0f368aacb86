/* What the pod may use of each card, and what its processes use. Sizes are KiB. The caller holds the library's mutex.
 */
#pragma once
#include <stdbool.h>

#include "driver.h"

/* A card is its place in the grant, or one of these. */
enum { OTHER_CARD = -1, EVERY_CARD = -2 };

int card_with_uuid(const char *uuid);

enum verdict { CHARGED, REFUSED, MUST_WAIT /* until the pod is woken */ };

/* Adds to this process's use, unless the pod would then be over its limit. The first refusal is explained on stderr. */
enum verdict charge(int card, u64 kib);
/* Changes a charge that was made, whatever the limit. */
void recharge(int card, u64 from_kib, u64 to_kib);

/* The card as the pod should see it. False if it is not the pod's. */
bool card_figures(int card, u64 *size_kib, u64 *free_kib);

/* What a process tells the plugin besides its use. */
enum flag { A_CALL_WAITS, HAS_MANAGED_MEMORY, SHARES_MEMORY, FLAGS };

/* A flag is up while the changes to it add up to more than zero. */
void change_flag(enum flag flag, int change);

/* From when parking begins until the pod is awake again. This one may be called without the mutex. */
bool is_parked(void);

/* For the child of a fork, which has none of its parent's locks. */
void forget_count(void);
