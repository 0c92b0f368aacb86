/* How the fake driver tells the stand-in NVML what a process holds of a card: by a lock as long as that, in KiB.
 *
 * The lock is on a file of the process's own, and /proc/locks shows it to every container of the node, with the
 * process's id as the reader knows it. It goes when the process does. Its start says which card it is about. */
#pragma once
#include <sys/types.h>

#define BOOKS_LENGTH (1LL << 32)

static inline off_t books_of(const char *uuid) {
    unsigned hash = 0;
    for (; *uuid && *uuid != ','; uuid++) hash = hash * 31 + (unsigned char)*uuid;
    return (1LL << 62) + (hash >> 3) * BOOKS_LENGTH;
}
