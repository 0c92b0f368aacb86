/* The count is kept in `count`, an empty file on which each process holds a read lock as long as what it uses. The
 * kernel drops a lock however its process ends, so the count cannot leak.
 *
 * These locks belong to the open file, which a mapping keeps open whatever descriptors the program closes. They do not
 * tell whose they are, so beside each the process holds a lock of the ordinary kind, which does: its name. */
#define _GNU_SOURCE
#include "count.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "growth.h"
#include "highs.h"
#include "libcuda.h"
#include "mutex.h"
#include "pod.h"

/* Each card has a region of places. A process locks the first byte of one place, and a byte for each KiB. */
#define PLACE (1LL << 32)
#define REGION (1LL << 56)
#define REGION_OF(card) (((card) + 1) * REGION)
enum { MOST_PLACES = 1 << 16 };

/* Before the regions, each flag has a byte, and each place has one for its door and one for its holder's name. */
#define BYTE_OF(flag) (2 * ((off_t)(flag) - A_CALL_WAITS))
#define DOOR_OF(card, number) (((card) + 1) * PLACE + (number))
#define NAME_OF(card, place) (DOOR_OF(card, ((place) - REGION_OF(card)) / PLACE) + MOST_PLACES)

/* After the regions, each card has a place in which a held allocation locks the byte of the limit that it needs. */
#define NEED_OF(card, kib) (REGION_OF(MAX_CARDS) + (card) * PLACE + (off_t)(kib))

/* A program that tries again and again gets one line in so many seconds. */
enum { QUIET_SECONDS = 60 };

/* A refusal may be due to a rival's charge that is about to be taken back, so it takes this many looks in a row. */
enum { LOOKS = 3, LONGEST_PAUSE_NS = 500 * 1000 };

static int file = -1;
static struct stat file_identity;
static void *file_mapping;
static struct {
    off_t place; /* 0 until one is claimed */
    u64 kib;
    u64 others_kib; /* what the pod's other processes had when this one last looked */
} own[MAX_CARDS];
static int flags[FLAGS];
static int64_t explained_at_ns;

/* Only has to differ between processes, whose ids repeat across containers. */
static u64 random_number(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return ((u64)now.tv_nsec ^ (u64)getpid() << 30 ^ (u64)&now) * 0x9e3779b97f4a7c15 >> 40;
}

static bool lock_with(int command, short type, off_t start, off_t length) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(file, command, &range) == 0;
}

static bool lock(short type, off_t start, off_t length) { return lock_with(F_OFD_SETLK, type, start, length); }

static bool sign_name(int card, off_t place) { return lock_with(F_SETLK, F_RDLCK, NAME_OF(card, place), 1); }

static bool find_rival(off_t start, off_t length, struct flock *found) {
    *found = (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(file, F_OFD_GETLK, found) == 0;
}

/* Adds the KiB of the other processes whose places are in [start, end). A query names any one of them. */
static bool add_others(off_t start, off_t end, u64 *kib) {
    while (start < end) {
        struct flock found;
        if (end - start == PLACE && start == own[start / REGION - 1].place) break; /* this saves a query */
        if (!find_rival(start, end - start, &found)) return false;
        if (found.l_type == F_UNLCK) break;
        if (found.l_start < start || found.l_len <= 0) return false; /* not a lock of this library's */
        off_t place = found.l_start - found.l_start % PLACE;
        *kib += (u64)found.l_len - 1;
        if (!add_others(start, place, kib)) return false;
        start = place + PLACE;
    }
    return true;
}

static bool publish(int card, u64 kib) {
    off_t end = own[card].place + 1 + (off_t)kib;
    bool done = kib < own[card].kib ? lock(F_UNLCK, end, (off_t)(own[card].kib - kib))
                                    : lock(F_RDLCK, own[card].place, end - own[card].place);
    own[card].kib = kib;
    return done;
}

/* Takes the first free place, since a sum needs a query for every gap. Read locks may overlap, so it first locks the
 * place's door: of two that want one place, one at least sees the other there or inside. */
static bool claim_place(int card) {
    for (off_t number = 0; !own[card].place; number++) {
        off_t door = DOOR_OF(card, number), place = REGION_OF(card) + number * PLACE;
        struct flock at_door, inside;
        if (number >= MOST_PLACES || !lock(F_RDLCK, door, 1)) return false;
        bool known = find_rival(door, 1, &at_door) && find_rival(place, PLACE, &inside);
        bool is_free = known && at_door.l_type == F_UNLCK && inside.l_type == F_UNLCK;
        if (is_free && sign_name(card, place) && lock(F_RDLCK, place, 1)) own[card].place = place;
        if (!lock(F_UNLCK, door, 1) || !known) return false;
        if (at_door.l_type != F_UNLCK) number += (off_t)(random_number() % 3); /* or the two could keep meeting */
    }
    return true;
}

/* A program may close descriptors that are not its own, and the number may then be another file's. */
static bool is_still_open(void) {
    struct stat now;
    return file >= 0 && fstat(file, &now) == 0 && now.st_ino == file_identity.st_ino &&
           now.st_dev == file_identity.st_dev;
}

/* If the file must be opened again, the new locks are taken before the old ones go. */
static bool has_count(void) {
    if (is_still_open()) return true;
    file = open_pod_file("count", O_RDONLY);
    if (file < 0 || fstat(file, &file_identity) != 0) return false;
    for (int card = 0; card < MAX_CARDS; card++)
        if (own[card].place && sign_name(card, own[card].place)) publish(card, own[card].kib);
    for (int flag = A_CALL_WAITS; flag < FLAGS; flag++)
        if (is_up((enum flag)flag)) lock(F_RDLCK, BYTE_OF(flag), 1);
    if (file_mapping) munmap(file_mapping, 1);
    file_mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED, file, 0);
    if (file_mapping == MAP_FAILED) file_mapping = NULL;
    if (file_mapping) madvise(file_mapping, 1, MADV_DONTFORK);
    return true;
}

void renew_name(void) {
    for (int card = 0; card < MAX_CARDS; card++)
        if (own[card].place && has_count()) sign_name(card, own[card].place);
}

/* libcuda's own thread does the parking and the restoring. A call of the program's goes on while parking begins if the
 * process holds memory, since the driver could not lock the process in the middle of that call. */
static bool must_wait(void) {
    enum mode mode = pod_mode();
    if (mode == AWAKE || mode == PARKED) return mode == PARKED;
    bool holds_memory = false;
    for (int card = 0; card < MAX_CARDS; card++) holds_memory |= own[card].kib > 0;
    return !is_libcuda_thread() && !(mode == PARKING && holds_memory);
}

static u64 limit_of(int card) {
    const struct limits *limits = pod_limits();
    return limits->card[card].limit_kib + (limits->mode != AWAKE && is_libcuda_thread() ? limits->slack_kib : 0);
}

/* What the limit leaves once this process has `own_kib`. Below zero if that is too much, or cannot be told. */
static int64_t left_with(int card, u64 own_kib) {
    own[card].others_kib = 0;
    bool known = add_others(REGION_OF(card), REGION_OF(card + 1), &own[card].others_kib);
    return known ? (int64_t)(limit_of(card) - own_kib - own[card].others_kib) : -1;
}

/* The range is raised first and the sum taken after, so of two that race, one at least sees the other. */
static bool charge_one(int card, u64 kib) {
    u64 before = own[card].kib, after = before + kib;
    if (kib >= PLACE - 1 - before || after > limit_of(card) || !claim_place(card)) return false;
    for (;;) {
        bool published = publish(card, after);
        if (published && left_with(card, after) >= 0) return true;
        publish(card, before);
        for (int looks = 1;; looks++) {
            nanosleep(&(struct timespec){.tv_nsec = (long)(random_number() % LONGEST_PAUSE_NS)}, NULL);
            if (published && left_with(card, after) >= 0) break;
            if (looks == LOOKS) return false;
        }
    }
}

static void explain(int card, u64 kib, const char *why_not_grown) {
    const struct limits *limits = pod_limits();
    char line[1024];
    int length;
    tell_plugin("refusals");
    if (explained_at_ns && now_ns() - explained_at_ns < (int64_t)QUIET_SECONDS * SECOND_NS) return;
    explained_at_ns = now_ns();
    if (!limits || file < 0)
        length = snprintf(line, sizeof line, "gpulease: no GPU memory: cannot read the grant in /run/gpulease\n");
    else if (card == OTHER_CARD)
        length = snprintf(line, sizeof line, "gpulease: no GPU memory on a card that is not in GPULEASE_DEVICES\n");
    else if (why_not_grown)
        length = snprintf(line, sizeof line,
                          "gpulease: out of GPU memory: the pod's grant cannot grow for %llu MiB more: %.511s\n",
                          (unsigned long long)(kib + 1023) / 1024, why_not_grown);
    else {
        bool is_elastic = pod_answers() && pod_answers()->is_elastic;
        length = snprintf(line, sizeof line,
                          "gpulease: out of GPU memory: %llu MiB more would pass the pod's %s of %llu MiB. "
                          "To raise it: kubectl gpulease resize %.383s --%s SIZE\n",
                          (unsigned long long)(kib + 1023) / 1024, is_elastic ? "maximum" : "grant",
                          (unsigned long long)limits->card[card].shown_kib / 1024, limits->pod,
                          is_elastic ? "max-memory" : "memory");
    }
    ssize_t written = write(STDERR_FILENO, line, (size_t)length);
    (void)written;
}

int card_with_uuid(const char *uuid) {
    const struct limits *limits = pod_limits();
    for (int card = 0; limits && card < (int)limits->cards; card++)
        if (strncmp(uuid, limits->card[card].uuid, sizeof limits->card[card].uuid) == 0) return card;
    return OTHER_CARD;
}

static void wait_while(bool (*is_too_early)(void)) {
    if (!is_too_early()) return;
    change_flag(A_CALL_WAITS, 1);
    while (is_too_early()) nap();
    change_flag(A_CALL_WAITS, -1);
}

static bool is_not_awake(void) { return pod_mode() != AWAKE; }

void wait_until_awake(void) { wait_while(is_not_awake); }

/* The plugin sets the mode and then reads the count, and this raises the count and then reads the mode. So either the
 * plugin knows of the charge, or the charge is taken back. */
static bool charge_or_hold(int card, u64 kib, struct hold *hold) {
    for (;;) {
        const struct limits *limits = pod_limits();
        if (must_wait()) end_hold(hold);
        wait_while(must_wait);
        if (!limits || !has_count() || card == OTHER_CARD) {
            explain(OTHER_CARD, kib, NULL);
            return false;
        }
        enum mode mode = pod_mode();
        if (must_wait()) continue;
        int first = card == EVERY_CARD ? 0 : card, end = card == EVERY_CARD ? (int)limits->cards : card + 1;
        int next = first;
        while (next < end && charge_one(next, kib)) next++;
        bool is_same_mode = pod_mode() == mode;
        if (is_same_mode && next == end) return true;
        for (int charged = first; charged < next; charged++) publish(charged, own[charged].kib - kib);
        if (!is_same_mode) continue;
        left_with(next, own[next].kib);
        if (keep_holding(hold, next, own[next].others_kib + own[next].kib + kib)) continue;
        explain(next, kib, hold->refusal);
        return false;
    }
}

bool charge(int card, u64 kib) {
    struct hold hold = {0};
    bool fits = charge_or_hold(card, kib, &hold);
    end_hold(&hold);
    return fits;
}

void mark_need(int card, u64 kib, bool is_needed) {
    if (has_count()) lock(is_needed ? F_RDLCK : F_UNLCK, NEED_OF(card, kib), 1);
}

void recharge(int card, u64 from_kib, u64 to_kib) {
    if (!from_kib && !to_kib) return;
    if (!to_kib) tell_highs();
    if (from_kib != to_kib) has_count();
    for (int charged = 0; charged < (int)pod_limits()->cards; charged++) {
        if (charged != card && card != EVERY_CARD) continue;
        if (from_kib != to_kib) publish(charged, own[charged].kib + to_kib - from_kib);
        if (to_kib && pod_mode() == AWAKE) note_high(charged, own[charged].others_kib + own[charged].kib);
    }
}

bool is_up(enum flag flag) { return flags[flag] > 0; }

void change_flag(enum flag flag, int change) {
    if (flag == NO_FLAG) return;
    bool was_up = is_up(flag);
    flags[flag] += change;
    if (is_up(flag) != was_up && has_count()) lock(is_up(flag) ? F_RDLCK : F_UNLCK, BYTE_OF(flag), 1);
    if (flag == A_CALL_WAITS && change > 0) {
        renew_name();
        tell_plugin("wakes");
    }
}

bool card_figures(int card, u64 *size_kib, u64 *free_kib) {
    if (card < 0 || !pod_limits() || !has_count()) return false;
    *size_kib = pod_limits()->card[card].shown_kib;
    int64_t room_to_grow = (int64_t)(*size_kib - pod_limits()->card[card].limit_kib);
    int64_t left = (int64_t)((u64)left_with(card, own[card].kib) + (room_to_grow > 0 ? (u64)room_to_grow : 0));
    *free_kib = left > 0 ? (u64)left : 0;
    return true;
}

void forget_count(void) {
    if (is_still_open()) close(file);
    file = -1;
    file_mapping = NULL;
    memset(own, 0, sizeof own);
    memset(flags, 0, sizeof flags);
    explained_at_ns = 0;
}
