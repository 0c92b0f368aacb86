/* The pod's folder, which the device plugin keeps; gpulease_device_plugin/cap_files.py is the other side.
 *
 * `limits` is mapped, and the plugin changes it in place. `count` is an empty file, on which each process holds a read
 * lock as long as what it uses. The kernel drops a lock however its process ends, so the count cannot leak. */
#define _GNU_SOURCE
#include "count.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifndef FOLDER
#define FOLDER "/run/gpulease"
#endif

enum { FORMAT = 1, MAX_CARDS = 64 /* the most that a request can name */ };

enum mode { AWAKE, PARKING, PARKED, RESTORING };

struct limits {
    u32 format, cards;
    _Atomic u32 mode, slack_kib; /* the driver needs a little more than the limit to park and to restore */
    char grant[48];
    char pod[384]; /* as `kubectl gpulease resize` takes it */
    struct {
        char uuid[48];
        _Atomic u64 limit_kib, shown_kib;
    } card[MAX_CARDS];
};

/* In `count`, each card has a region of places. A process locks the first byte of one place, and a byte a KiB. */
#define PLACE (1LL << 32)
#define REGION (1LL << 56)
#define REGION_OF(card) (((card) + 1) * REGION)

/* Before the regions, each flag has a byte, and so has each place's door. */
#define BYTE_OF(flag) (2 * (off_t)(flag))
#define DOOR_OF(card, number) (((card) + 1) * PLACE + (number))
enum { MOST_PLACES = 1 << 16 };
/* A refusal may be due to a rival's charge that is about to be taken back, so it takes this many looks in a row. */
enum { LOOKS = 3, LONGEST_PAUSE_NS = 500 * 1000 };

static const struct limits *_Atomic limits;
static int file = -1;
static struct stat file_identity;
static struct {
    off_t place; /* 0 until one is claimed */
    u64 kib;
    u64 settled_kib; /* without a charge that is only being tried */
    bool crowded;    /* another process was seen in its place */
} own[MAX_CARDS];
static int flags[FLAGS];
static bool explained;
static bool moved_out; /* it has given memory up while being parked, and is to get that back first */
/* Only has to differ between processes, whose ids repeat across containers. */
static u64 random_number(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return ((u64)now.tv_nsec ^ (u64)getpid() << 30 ^ (u64)&now) * 0x9e3779b97f4a7c15 >> 40;
}

static bool lock(short type, off_t start, off_t length) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(file, F_SETLK, &range) == 0;
}

static bool find_rival(off_t start, off_t length, struct flock *found) {
    *found = (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(file, F_GETLK, found) == 0;
}

/* Adds the KiB of the other processes whose places are in [start, end). A query names any one of them. */
static bool add_others(int card, off_t start, off_t end, u64 *kib) {
    while (start < end) {
        struct flock found;
        if (!find_rival(start, end - start, &found)) return false;
        if (found.l_type == F_UNLCK) break;
        if (found.l_start < start || found.l_len <= 0) return false; /* not a lock of this library's */
        off_t place = found.l_start - found.l_start % PLACE;
        *kib += (u64)found.l_len - 1;
        own[card].crowded |= place == own[card].place;
        if (!add_others(card, start, place, kib)) return false;
        start = place + PLACE;
    }
    return true;
}

/* Locks the whole range each time, since closing any descriptor of the file drops the process's locks. */
static bool publish(int card, u64 kib) {
    off_t end = own[card].place + 1 + (off_t)kib;
    bool done = own[card].place && lock(F_RDLCK, own[card].place, end - own[card].place);
    if (own[card].place && kib < own[card].kib) lock(F_UNLCK, end, (off_t)(own[card].kib - kib));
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
        if (known && at_door.l_type == F_UNLCK && inside.l_type == F_UNLCK && lock(F_RDLCK, place, 1))
            own[card].place = place;
        if (!lock(F_UNLCK, door, 1) || !known) return false;
        if (at_door.l_type != F_UNLCK) number += (off_t)(random_number() % 3); /* or the two could keep meeting */
    }
    return true;
}

/* A process that has lost its locks, by closing a descriptor of the file, may find that another has its place. */
static bool move_on(int card) {
    lock(F_UNLCK, own[card].place, PLACE);
    own[card].place = 0;
    own[card].crowded = false;
    return claim_place(card);
}

static bool has_limits(void) {
    if (limits) return true;
    int fd = open(FOLDER "/limits", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    struct stat status;
    bool whole = fstat(fd, &status) == 0 && status.st_size >= (off_t)sizeof *limits;
    struct limits *mapped = whole ? mmap(NULL, sizeof *limits, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    close(fd);
    if (mapped == MAP_FAILED) return false;
    if (mapped->format == FORMAT && mapped->cards <= MAX_CARDS)
        limits = mapped;
    else
        munmap(mapped, sizeof *limits);
    return limits != NULL;
}

/* A program may close descriptors that are not its own, and the number may then be another file's. */
static bool has_count(void) {
    struct stat now;
    if (file >= 0 && fstat(file, &now) == 0 && now.st_ino == file_identity.st_ino && now.st_dev == file_identity.st_dev)
        return true;
    file = open(FOLDER "/count", O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &file_identity) != 0) return false;
    for (int card = 0; card < MAX_CARDS; card++)
        if (own[card].place) publish(card, own[card].kib);
    for (int flag = 0; flag < FLAGS; flag++)
        if (flags[flag] > 0) lock(F_RDLCK, BYTE_OF(flag), 1);
    return true;
}

static bool must_wait(void) {
    enum mode mode = limits->mode;
    if (mode == AWAKE || mode == PARKED) return mode == PARKED;
    bool is_being_moved = moved_out;
    for (u32 card = 0; card < limits->cards; card++) is_being_moved |= own[card].settled_kib > 0;
    return !is_being_moved;
}

static u64 limit_of(int card) {
    return must_wait() ? 0 : limits->card[card].limit_kib + (is_parked() ? limits->slack_kib : 0);
}

/* What the limit leaves once this process has `own_kib`. Below zero if that is too much, or cannot be told. */
static int64_t left_with(int card, u64 own_kib) {
    u64 limit = limit_of(card), used = own_kib;
    return add_others(card, REGION_OF(card), REGION_OF(card + 1), &used) ? (int64_t)(limit - used) : -1;
}

/* The range is raised first and the sum taken after, so of two that race, one at least sees the other. */
static bool charge_one(int card, u64 kib) {
    u64 before = own[card].kib, after = before + kib;
    if (kib >= PLACE - 1 - before || after > limit_of(card) || !claim_place(card)) return false;
    for (;;) {
        bool published = publish(card, after);
        bool fits = published && left_with(card, after) >= 0;
        if (own[card].crowded) {
            if (move_on(card)) continue;
            own[card].kib = before;
            return false;
        }
        if (fits) return true;
        publish(card, before);
        for (int looks = 1;; looks++) {
            nanosleep(&(struct timespec){.tv_nsec = (long)(random_number() % LONGEST_PAUSE_NS)}, NULL);
            if (published && left_with(card, after) >= 0) break;
            if (looks == LOOKS) return false;
        }
    }
}

/* A byte in a pipe outlasts a process that dies of the refusal. Opened for reading too, it never raises SIGPIPE. */
static void count_refusal(void) {
    int fd = open(FOLDER "/refusals", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return;
    ssize_t written = write(fd, "", 1);
    (void)written;
    close(fd);
}

static void explain(int card, u64 kib) {
    char line[1024];
    int length;
    count_refusal();
    if (explained) return;
    explained = true;
    if (!limits || file < 0)
        length = snprintf(line, sizeof line, "gpulease: no GPU memory: cannot read the grant in " FOLDER "\n");
    else if (card == OTHER_CARD)
        length = snprintf(line, sizeof line, "gpulease: no GPU memory on a card that is not in GPULEASE_DEVICES\n");
    else
        length = snprintf(line, sizeof line,
                          "gpulease: out of GPU memory: %llu MiB more would pass the pod's grant of %llu MiB. "
                          "To raise it: kubectl gpulease resize %.383s --memory SIZE\n",
                          (unsigned long long)(kib + 1023) / 1024,
                          (unsigned long long)limits->card[card].shown_kib / 1024, limits->pod);
    ssize_t written = write(STDERR_FILENO, line, (size_t)length);
    (void)written;
}

int card_with_uuid(const char *uuid) {
    for (int card = 0; has_limits() && card < (int)limits->cards; card++)
        if (strncmp(uuid, limits->card[card].uuid, sizeof limits->card[card].uuid) == 0) return card;
    return OTHER_CARD;
}

enum verdict charge(int card, u64 kib) {
    if (!has_limits() || !has_count() || card == OTHER_CARD) {
        explain(OTHER_CARD, kib);
        return REFUSED;
    }
    if (must_wait()) return MUST_WAIT;
    int first = card == EVERY_CARD ? 0 : card, end = card == EVERY_CARD ? (int)limits->cards : card + 1;
    for (int each = first; each < end; each++) {
        if (charge_one(each, kib)) continue;
        bool waits = must_wait(); /* parking may have begun meanwhile */
        if (!waits) explain(each, kib);
        while (each-- > first) publish(each, own[each].settled_kib);
        return waits ? MUST_WAIT : REFUSED;
    }
    for (int each = first; each < end; each++) own[each].settled_kib = own[each].kib;
    moved_out &= is_parked();
    return CHARGED;
}

void recharge(int card, u64 from_kib, u64 to_kib) {
    if (from_kib == to_kib) return;
    if (!has_count()) file = -1;
    moved_out |= is_parked();
    for (int each = 0; each < (int)limits->cards; each++)
        if (each == card || card == EVERY_CARD) publish(each, own[each].settled_kib += to_kib - from_kib);
}

void change_flag(enum flag flag, int change) {
    flags[flag] += change;
    if (has_count()) lock(flags[flag] > 0 ? F_RDLCK : F_UNLCK, BYTE_OF(flag), 1);
}

bool is_parked(void) { return limits && limits->mode != AWAKE; }

bool card_figures(int card, u64 *size_kib, u64 *free_kib) {
    if (card < 0 || !has_limits() || !has_count()) return false;
    int64_t left = left_with(card, own[card].kib);
    *size_kib = limits->card[card].shown_kib;
    *free_kib = left > 0 ? (u64)left : 0;
    return true;
}

void forget_count(void) {
    memset(own, 0, sizeof own);
    memset(flags, 0, sizeof flags);
    explained = moved_out = false;
}
