/* The cap. Every allocator of GPU memory meets the kernel driver in ioctl, so that is the one function that it wraps.
 * docs/cap.md says what it holds and what it does not.
 *
 * It is loaded into every process of a container, and does nothing in one until that speaks to NVIDIA's driver.
 *
 *   requests.c   follows the requests to the driver      objects.c  remembers what they have made
 *   count.c      keeps the pod within its limit          pod.c      reads and writes the plugin's files
 *   libcuda.c    sees CUDA calls work, and wait          mappings.c follows what libcuda maps
 *   growth.c     holds an allocation while a grant grows highs.c    tells the pod's peaks */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "highs.h"
#include "mutex.h"
#include "objects.h"
#include "requests.h"

#define EXPORTED __attribute__((visibility("default")))

typedef int (*ioctl_function)(int, unsigned long, ...);

static _Atomic ioctl_function next_ioctl;

static void start_afresh(void) {
    forget_mutex();
    forget_objects();
    forget_count();
    forget_highs();
}

/* Later on, dlsym could wait for ever on a thread that is loading a library, and would clear what dlerror says. */
__attribute__((constructor)) static void start(void) {
    int error = errno;
    next_ioctl = (ioctl_function)dlsym(RTLD_NEXT, "ioctl");
    pthread_atfork(NULL, NULL, start_afresh);
    errno = error;
}

/* Another library's constructor may run before ours. */
int forward(struct call call) {
    if (!next_ioctl) return (int)syscall(SYS_ioctl, call.fd, call.request, call.argument);
    return next_ioctl(call.fd, call.request, call.argument);
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    return serve((struct call){fd, request, argument, __builtin_return_address(0)});
}

/* AddressSanitizer would refuse to start, since we are loaded before it. We wrap nothing that it relies on. */
EXPORTED __attribute__((no_sanitize("address"))) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}
