#define _GNU_SOURCE
#include "growth.h"

#include <time.h>

#include "count.h"
#include "libcuda.h"
#include "mutex.h"
#include "pod.h"

enum { PATIENCE_SECONDS = 30 };

/* libcuda and the frameworks each try a failed allocation again, and every try would otherwise wait afresh. */
static _Atomic int64_t gives_up_until_ns;

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

void end_hold(struct hold *hold) {
    if (hold->need_kib) mark_need(hold->card, hold->need_kib, false);
    hold->need_kib = 0;
}

static bool may_grow_to(int card, u64 need_kib) {
    const struct limits *limits = pod_limits();
    u64 most_kib = limits->card[card].shown_kib;
    bool is_driver_copying = pod_mode() != AWAKE && is_libcuda_thread();
    return need_kib <= most_kib && limits->card[card].limit_kib < most_kib && !is_driver_copying;
}

bool keep_holding(struct hold *hold, int card, u64 need_kib) {
    const struct answers *answers = may_grow_to(card, need_kib) ? pod_answers() : NULL;
    if (!answers) {
        /* The limit may have reached the maximum just now, which calls for one more try. */
        bool has_just_grown = hold->need_kib && need_kib <= pod_limits()->card[card].limit_kib;
        end_hold(hold);
        return has_just_grown;
    }
    bool is_new = !hold->need_kib || card != hold->card;
    u32 refusals = answers->refusals, promises = answers->promises;
    u64 refused_kib = answers->refused_kib[card];
    if (is_new || promises != hold->promises) hold->answered_at_ns = now_ns();
    if (!is_new && refusals != hold->refusals && refused_kib && need_kib >= refused_kib) hold->refusal = answers->why;
    bool has_timed_out = now_ns() - hold->answered_at_ns > (int64_t)PATIENCE_SECONDS * SECOND_NS;
    if (has_timed_out) gives_up_until_ns = now_ns() + SECOND_NS;
    if (has_timed_out || (is_new && now_ns() < gives_up_until_ns))
        hold->refusal = "gpulease has not answered in 30 s. Run: kubectl gpulease doctor";
    if (hold->refusal) return false;
    hold->refusals = refusals;
    hold->promises = promises;
    /* The need changes as other processes allocate and free. The mark is renewed, since threads may share one. */
    bool has_changed = is_new || need_kib != hold->need_kib;
    mark_need(card, need_kib, true);
    if (has_changed) {
        end_hold(hold);
        tell_plugin("holds");
    }
    hold->card = card;
    hold->need_kib = need_kib;
    nap();
    return true;
}
