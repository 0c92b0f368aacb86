#include "highs.h"

#include <errno.h>
#include <string.h>

#include "growth.h"
#include "pod.h"

static struct {
    u32 untold_mib, told_mib;
    int64_t told_at_ns;
} highs[MAX_CARDS];
static int cards; /* none beyond these has been noted */

void note_high(int card, u64 kib) {
    u32 mib = (u32)((kib + 1023) / 1024);
    if (mib > highs[card].untold_mib) highs[card].untold_mib = mib;
    if (card >= cards) cards = card + 1;
}

void tell_highs(void) {
    for (int card = 0; card < cards; card++) {
        u32 record[2] = {(u32)card, highs[card].untold_mib};
        bool is_news = record[1] > highs[card].told_mib || (record[1] && now_ns() - highs[card].told_at_ns > SECOND_NS);
        if (!is_news || !send_to_plugin("highs", record, sizeof record)) continue;
        highs[card].told_mib = record[1];
        highs[card].told_at_ns = now_ns();
        highs[card].untold_mib = 0;
    }
}

/* Most programs end without freeing anything. The mutex is not taken, since a signal handler may be calling exit. */
__attribute__((destructor)) static void tell_at_exit(void) {
    int error = errno;
    tell_highs();
    errno = error;
}

void forget_highs(void) { memset(highs, 0, sizeof highs); }
