/* The pod's files, which the device plugin keeps beside this library. gpulease_device_plugin/capping/cap_files.py is
 * the other side. A running container keeps the library that it started with, so the formats may only grow. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "driver.h"

enum { MAX_CARDS = 64 /* the most that a request can name */ };

enum mode { AWAKE, PARKING, PARKED, RESTORING };

/* The file `limits`, which the plugin changes in place. */
struct limits {
    u32 format, cards;
    _Atomic u32 mode, slack_kib; /* the driver needs a little more than the limit to park and to restore */
    char grant[48];
    char pod[384]; /* as `kubectl gpulease resize` takes it */
    struct {
        char uuid[48];
        _Atomic u64 limit_kib, shown_kib; /* an elastic pod is shown its maximum, and may grow up to that */
    } card[MAX_CARDS];
};

/* The file `answers`, in which the plugin says what has become of a wish to grow. It changes a count last. */
struct answers {
    _Atomic u32 refusals, promises; /* a promise says that room is on its way */
    _Atomic u32 is_elastic, unused;
    _Atomic u64 refused_kib[MAX_CARDS]; /* the least that the last refusal was of, or 0 */
    char why[512];
};

/* Finds the folder. It asks the loader, so the caller must not hold the library's mutex. */
void find_pod(void);

/* It is AWAKE for as long as the limits have not been read. */
enum mode pod_mode(void);

/* The caller of the rest holds the library's mutex. */

/* NULL if they cannot be read. */
const struct limits *pod_limits(void);

const struct answers *pod_answers(void);

int open_pod_file(const char *name, int flags);

/* Writes a byte to one of the pipes. It outlasts the process, and is dropped if the plugin is not listening. */
void tell_plugin(const char *pipe);
/* The same with these bytes, which arrive whole or not at all. */
bool send_to_plugin(const char *pipe, const void *bytes, size_t size);
