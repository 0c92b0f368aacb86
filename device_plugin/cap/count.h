/* What the pod may use of each card, and what its processes use. Sizes are KiB. The caller holds the library's mutex.
 */
#pragma once
#include <stdbool.h>

#include "driver.h"

/* A card is its place in the grant, or one of these. */
enum { OTHER_CARD = -1, EVERY_CARD = -2 };

int card_with_uuid(const char *uuid);

/* Adds to this process's use, unless the pod would then be over its limit. The first refusal is explained on stderr. */
bool charge(int card, u64 kib);

/* Changes a charge that was made, whatever the limit. */
void recharge(int card, u64 from_kib, u64 to_kib);

/* The card as the pod should see it. False if it is not the pod's. */
bool card_figures(int card, u64 *size_kib, u64 *free_kib);

/* For the child of a fork, which has none of its parent's locks. */
void forget_count(void);
