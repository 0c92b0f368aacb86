/* A CUDA call that launches, copies or allocates takes a read-write lock in libcuda, and so shows that the pod works.
 * While the process is parked, libcuda holds that lock and some mutexes, so a call that waits for one is the sign to
 * wake. NVIDIA documents none of this, which is why each node tests it.
 *
 * We change the table through which libcuda calls other libraries. The locks of all other code stay as they are. */
#define _GNU_SOURCE
#include "libcuda.h"

#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#include "count.h"
#include "growth.h"
#include "mappings.h"
#include "mutex.h"
#include "pod.h"

enum { PATIENCE_NS = SECOND_NS / 10 };

static _Atomic uintptr_t code_start, code_end;
static OF_THIS_THREAD bool was_started_by_libcuda;

bool is_in_libcuda(const void *address) { return (uintptr_t)address >= code_start && (uintptr_t)address < code_end; }

/* The thread that parks the process is started before we watch. The driver itself finds it by its name, which is "cuda"
 * and eleven hexadecimal digits. A program's own name may well begin with "cuda" too. */
bool is_libcuda_thread(void) {
    char name[16] = "";
    if (was_started_by_libcuda) return true;
    prctl(PR_GET_NAME, name);
    return strncmp(name, "cuda", 4) == 0 && strspn(name + 4, "0123456789abcdef") == 11;
}

void note_work(void) {
    static _Atomic int64_t quiet_until_ns;
    int64_t now = now_ns(), until_ns = quiet_until_ns;
    if (now < until_ns || is_libcuda_thread()) return;
    if (!atomic_compare_exchange_strong(&quiet_until_ns, &until_ns, now + SECOND_NS)) return;
    enter();
    renew_name();
    tell_plugin("work");
    leave();
}

/* ---- Locks ---- */

enum lock_kind { MUTEX, FOR_READING, FOR_WRITING };

static int lock_within(enum lock_kind kind, void *lock, long patience_ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long ns = now.tv_nsec + patience_ns;
    struct timespec deadline = {now.tv_sec + ns / SECOND_NS, ns % SECOND_NS};
    if (kind == MUTEX) return pthread_mutex_timedlock(lock, &deadline);
    return (kind == FOR_READING ? pthread_rwlock_timedrdlock : pthread_rwlock_timedwrlock)(lock, &deadline);
}

static void change_sign(int change) {
    enter();
    change_flag(A_CALL_WAITS, change);
    leave();
}

/* The mode is read again and again, since parking may begin during the wait. A short wait for a mutex gives no sign, or
 * two threads that only poll would wake the pod by meeting. */
static int wait_for(enum lock_kind kind, void *lock) {
    int result = kind == MUTEX ? lock_within(kind, lock, PATIENCE_NS) : ETIMEDOUT;
    bool gives_sign = false;
    while (result == ETIMEDOUT) {
        if (!gives_sign && pod_mode() != AWAKE && !is_libcuda_thread()) {
            gives_sign = true;
            change_sign(1);
        }
        result = lock_within(kind, lock, PATIENCE_NS);
    }
    if (gives_sign) change_sign(-1);
    return result;
}

static int lock_mutex(pthread_mutex_t *mutex) {
    int result = pthread_mutex_trylock(mutex);
    return result == EBUSY ? wait_for(MUTEX, mutex) : result;
}

static int lock_for_reading(pthread_rwlock_t *lock) {
    note_work();
    int result = pthread_rwlock_tryrdlock(lock);
    return result == EBUSY ? wait_for(FOR_READING, lock) : result;
}

static int lock_for_writing(pthread_rwlock_t *lock) {
    note_work();
    int result = pthread_rwlock_trywrlock(lock);
    return result == EBUSY ? wait_for(FOR_WRITING, lock) : result;
}

/* ---- Threads ---- */

struct task {
    void *(*function)(void *);
    void *argument;
};

static void *run_task(void *allocated) {
    struct task task = *(struct task *)allocated;
    free(allocated);
    was_started_by_libcuda = true;
    return task.function(task.argument);
}

static int start_thread(pthread_t *thread, const pthread_attr_t *settings, void *(*function)(void *), void *argument) {
    struct task *task = malloc(sizeof *task);
    if (!task) return EAGAIN;
    *task = (struct task){function, argument};
    int result = pthread_create(thread, settings, run_task, task);
    if (result != 0) free(task);
    return result;
}

/* ---- libcuda's table of calls ---- */

static const struct {
    const char *name;
    void *ours;
} redirections[] = {
    {"pthread_mutex_lock", (void *)lock_mutex},
    {"pthread_rwlock_rdlock", (void *)lock_for_reading},
    {"pthread_rwlock_wrlock", (void *)lock_for_writing},
    {"pthread_create", (void *)start_thread},
    {"mmap", (void *)map_for_libcuda},
    {"mmap64", (void *)map_for_libcuda},
    {"munmap", (void *)unmap_for_libcuda},
};
enum { REDIRECTIONS = sizeof redirections / sizeof *redirections, OPTIONAL = 1 << 5 /* mmap64 */ };

/* The loader may have made the slot read-only, as a part of the segment `sealed`. */
static bool fill_slot(uintptr_t slot, void *function, uintptr_t base, const ElfW(Phdr) * sealed) {
    uintptr_t mask = ~((uintptr_t)getpagesize() - 1), page = slot & mask, start = sealed ? base + sealed->p_vaddr : 0;
    bool is_sealed = sealed && page >= (start & mask) && page < ((start + sealed->p_memsz) & mask);
    if (is_sealed && mprotect((void *)page, 1, PROT_READ | PROT_WRITE) != 0) return false;
    *(void *_Atomic *)slot = function;
    if (is_sealed) mprotect((void *)page, 1, PROT_READ);
    return true;
}

/* If a slot is missing, libcuda does not count as watched. Its memory is then flagged, and the pod is left in peace. */
static int redirect_if_libcuda(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    if (!strstr(library->dlpi_name, "libcuda.so")) return 0;
    uintptr_t base = library->dlpi_addr, end = 0, dynamic[DT_NUM] = {0}; /* glibc has made these addresses absolute */
    const ElfW(Phdr) *sealed = NULL;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        if (part->p_type == PT_LOAD) end = base + part->p_vaddr + part->p_memsz;
        if (part->p_type == PT_GNU_RELRO) sealed = part;
        if (part->p_type != PT_DYNAMIC) continue;
        for (const ElfW(Dyn) *entry = (void *)(base + part->p_vaddr); entry->d_tag != DT_NULL; entry++)
            if ((u64)entry->d_tag < DT_NUM) dynamic[entry->d_tag] = entry->d_un.d_ptr;
    }
    const ElfW(Sym) *symbols = (void *)dynamic[DT_SYMTAB];
    const ElfW(Rela) *calls = (void *)dynamic[DT_JMPREL];
    unsigned filled = OPTIONAL;
    for (size_t call = 0; call < dynamic[DT_PLTRELSZ] / sizeof *calls; call++) {
        const char *name = (char *)dynamic[DT_STRTAB] + symbols[ELF64_R_SYM(calls[call].r_info)].st_name;
        for (int i = 0; i < REDIRECTIONS; i++)
            if (strcmp(name, redirections[i].name) == 0 &&
                fill_slot(base + calls[call].r_offset, redirections[i].ours, base, sealed))
                filled |= 1u << i;
    }
    if (filled != (1u << REDIRECTIONS) - 1) return 0;
    code_start = base;
    code_end = end;
    return 1;
}

/* The loader lets one thread at a time go through its list. */
void watch_libcuda(void) {
    int error = errno;
    dl_iterate_phdr(redirect_if_libcuda, NULL);
    errno = error;
}
