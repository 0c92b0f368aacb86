/* The sign that a parked process wants to wake.
 *
 * While the driver has a process locked, libcuda holds a read-write lock, and each CUDA call waits for that. NVIDIA
 * does not document this, so nothing outside this file relies on it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>

#include "count.h"
#include "mutex.h"

typedef int (*lock_function)(pthread_rwlock_t *);

/* libcuda's own threads, whose names begin with "cuda", wait there too. */
static bool is_cuda_call(const void *caller) {
    int error = errno;
    char thread[16] = "";
    Dl_info from;
    bool from_libcuda = dladdr(caller, &from) && from.dli_fname && strstr(from.dli_fname, "libcuda.so");
    prctl(PR_GET_NAME, thread);
    errno = error;
    return from_libcuda && strncmp(thread, "cuda", 4) != 0;
}

static void change_sign(int change) {
    enter();
    change_flag(A_CALL_WAITS, change);
    leave();
}

static int take(_Atomic lock_function *next, const char *name, lock_function try, pthread_rwlock_t *lock,
                void *caller) {
    if (!*next) *next = (lock_function)dlsym(RTLD_NEXT, name);
    if (!is_parked() || has_mutex()) return (*next)(lock);
    if (try(lock) == 0) return 0;
    if (!is_cuda_call(caller)) return (*next)(lock);
    change_sign(1);
    int result = (*next)(lock);
    change_sign(-1);
    return result;
}

__attribute__((visibility("default"))) int pthread_rwlock_wrlock(pthread_rwlock_t *lock) {
    static _Atomic lock_function next;
    return take(&next, "pthread_rwlock_wrlock", pthread_rwlock_trywrlock, lock, __builtin_return_address(0));
}

__attribute__((visibility("default"))) int pthread_rwlock_rdlock(pthread_rwlock_t *lock) {
    static _Atomic lock_function next;
    return take(&next, "pthread_rwlock_rdlock", pthread_rwlock_tryrdlock, lock, __builtin_return_address(0));
}
