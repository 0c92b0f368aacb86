/* Tells the plugin the most that the pod has held, which it could miss between two probes. */
#pragma once
#include "driver.h"

/* The caller of both holds the library's mutex. */

/* An allocation has brought the pod's count on this card to `kib`. */
void note_high(int card, u64 kib);

/* Call it before the count falls. It sends a record at once if that is the highest yet, and else one a second. */
void tell_highs(void);

/* For the child of a fork. */
void forget_highs(void);
