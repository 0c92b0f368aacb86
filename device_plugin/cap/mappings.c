/* Two kinds of mapping matter.
 *
 * Managed memory is allocated by mapping the UVM driver's device. It can move to any card, so it counts on all.
 *
 * Status pages are the host memory in which the GPU tells libcuda of errors, finished work and the times of events.
 * Calls that synchronize or query read them without a lock, and a checkpoint takes them away. The GPU is idle by then,
 * so we leave a copy in their place. It says all that those calls want to know, and they return without a wake. */
#define _GNU_SOURCE
#include "mappings.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libcuda.h"
#include "mutex.h"
#include "objects.h"
#include "pod.h"

/* The smaller status pages belong to a channel, and a restore starts those afresh. */
enum { SMALLEST_RESTORED_PAGE = 2 << 20 };

/* Each context has a pool of semaphores, which it maps just as it maps managed memory. */
static OF_THIS_THREAD u64 semaphores;
/* The CPU only writes to such memory, and would take long to read it. */
static OF_THIS_THREAD bool maps_write_combined;

void announce_semaphores(u64 address) { semaphores = address; }

void announce_mapping(bool is_write_combined) { maps_write_combined = is_write_combined; }

static bool is_device(int fd, const char *ending) {
    char link[32], path[512];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t start = readlink(link, path, sizeof path) - (ssize_t)strlen(ending);
    return start >= 0 && memcmp(path + start, ending, strlen(ending)) == 0;
}

static bool admit_managed(void *address, size_t length) {
    if ((u64)address == semaphores) {
        semaphores = 0;
        return true;
    }
    if (!charge(EVERY_CARD, kib_of(length))) return false;
    recharge(EVERY_CARD, kib_of(length), kib_of(length));
    struct object *object = add_mapping((u64)address, length, MANAGED_MEMORY);
    if (object) {
        object->card = EVERY_CARD;
        object->kib = kib_of(length);
        set_flag_of(object, HAS_MANAGED_MEMORY);
    }
    return true;
}

/* It is one step, so a thread that is reading the page never finds it gone. */
static bool replace_by_copy(void *page, size_t length) {
    void *copy = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return false;
    memcpy(copy, page, length);
    if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, page) != MAP_FAILED) return true;
    munmap(copy, length);
    return false;
}

/* A restore maps new memory over the copy, and fills it only later. Meanwhile events would seem to have taken no time,
 * so we fill it first, through a mapping of our own. */
static void fill_ahead(const void *copy, size_t length, int fd, off_t offset) {
    void *fresh = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (fresh == MAP_FAILED) return;
    memcpy(fresh, copy, length);
    munmap(fresh, length);
}

/* The control device maps host memory. Video memory and registers come from a card's own device. */
void *map_for_libcuda(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    bool is_of_file = flags & MAP_SHARED && !(flags & MAP_ANONYMOUS);
    if (!is_of_file && !(flags & MAP_FIXED)) return mmap(address, length, protection, flags, fd, offset);
    enter();
    bool is_managed = is_of_file && flags & MAP_FIXED && is_device(fd, "/nvidia-uvm");
    bool is_status_page = is_of_file && protection & PROT_READ && !maps_write_combined && is_device(fd, "/nvidiactl");
    struct object *old = flags & MAP_FIXED ? find_mapping((u64)address, length) : NULL;
    bool is_checkpoint = protection == PROT_NONE && pod_mode() != AWAKE && is_libcuda_thread();
    if (old && old->mapping == STATUS_PAGE && is_checkpoint && replace_by_copy(address, length)) {
        old->mapping = COPY_OF_STATUS_PAGE;
        leave();
        return address;
    }
    if (old && old->mapping == COPY_OF_STATUS_PAGE && is_status_page && length >= SMALLEST_RESTORED_PAGE)
        fill_ahead(address, length, fd, offset);
    if (flags & MAP_FIXED) remove_mappings((u64)address, length);
    /* libcuda takes no failure here for a lack of memory, so a refusal reaches the program as CUDA_ERROR_UNKNOWN. It
     * ignores a failure of the request that follows, and never recovers from a failure of the one after that. */
    bool is_refused = is_managed && !admit_managed(address, length);
    void *mapped = is_refused ? MAP_FAILED : mmap(address, length, protection, flags, fd, offset);
    int error = is_refused ? ENOMEM : errno;
    if (mapped == MAP_FAILED && is_managed) remove_mappings((u64)address, length);
    if (mapped != MAP_FAILED && is_status_page) add_mapping((u64)mapped, length, STATUS_PAGE);
    leave();
    errno = error;
    return mapped;
}

/* It is forgotten first, since another thread may be given the address at once. */
int unmap_for_libcuda(void *address, size_t length) {
    enter();
    remove_mappings((u64)address, length);
    leave();
    return munmap(address, length);
}
