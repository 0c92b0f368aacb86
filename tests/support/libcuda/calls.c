/* The calls through which a program meets the driver: on its device files, and on what tells that it is loaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fake.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool is_tracing;
static const char *fault, *cards;

void lock_driver(void) { pthread_mutex_lock(&mutex); }
void unlock_driver(void) { pthread_mutex_unlock(&mutex); }

static void start_afresh(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forget_objects();
    forget_gpu();
}

__attribute__((constructor)) static void start(void) {
    is_tracing = getenv("FAKE_TRACE");
    fault = getenv("FAKE_FAULT");
    cards = getenv("FAKE_CARDS") ? getenv("FAKE_CARDS") : getenv("GPULEASE_DEVICES");
    pthread_atfork(NULL, NULL, start_afresh);
}

void trace(const char *format, ...) {
    if (!is_tracing) return;
    char thread[16], line[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    prctl(PR_GET_NAME, thread);
    fprintf(stderr, "[%s] %s\n", thread, line);
}

bool has_fault(const char *name) { return fault && strcmp(fault, name) == 0; }

bool is_checkpointing(void) {
    char thread[16];
    prctl(PR_GET_NAME, thread);
    return strncmp(thread, "cuda0", 5) == 0;
}

const char *uuid_of(u32 card) {
    const char *list = cards;
    for (; list && card; card--) list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    return list;
}

u32 card_count(void) {
    u32 count = 0;
    while (count < MOST_CARDS && uuid_of(count)) count++;
    return count;
}

/* ---- Files ---- */

enum { MOST_DESCRIPTORS = 1 << 16, NVIDIA_MAJOR = 195, CONTROL_MINOR = 255, UVM_MAJOR = 234 };

static _Atomic dev_t devices[MOST_DESCRIPTORS]; /* 0 for any other file */

static dev_t device_of(int fd) { return fd >= 0 && fd < MOST_DESCRIPTORS ? devices[fd] : 0; }

static bool is_ours(const char *path) { return strncmp(path, "/dev/nvidia", strlen("/dev/nvidia")) == 0; }

static dev_t device_at(const char *path) {
    u32 card;
    errno = ENOENT;
    if (strcmp(path, "/dev/nvidiactl") == 0) return makedev(NVIDIA_MAJOR, CONTROL_MINOR);
    if (strcmp(path, "/dev/nvidia-uvm") == 0) return makedev(UVM_MAJOR, 0);
    if (strcmp(path, "/dev/nvidia-uvm-tools") == 0) return makedev(UVM_MAJOR, 1);
    return sscanf(path, "/dev/nvidia%u", &card) == 1 && card < card_count() ? makedev(NVIDIA_MAJOR, card) : 0;
}

/* An eventfd stands for the device, so poll finds no event on it. */
EXPORTED int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);
    if (!is_ours(path)) return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    dev_t device = device_at(path);
    int fd = device ? eventfd(0, EFD_CLOEXEC) : -1;
    if (fd >= 0 && fd < MOST_DESCRIPTORS) devices[fd] = device;
    return fd;
}
EXPORTED int open64(const char *path, int flags, ...) __attribute__((alias("open")));

EXPORTED int close(int fd) {
    if (device_of(fd)) devices[fd] = 0;
    return (int)syscall(SYS_close, fd);
}

/* libcuda was built against a glibc in which this is `stat`. */
EXPORTED int __xstat(int version, const char *path, struct stat *status) {
    (void)version;
    if (!is_ours(path)) return (int)syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
    *status = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = device_at(path)};
    return status->st_rdev ? 0 : -1;
}
EXPORTED int __xstat64(int version, const char *path, struct stat *status) __attribute__((alias("__xstat")));

/* libcuda would link the devices afresh in /dev/char, where a machine with a real card has that card's links. */
static bool is_device_link(const char *path) { return strncmp(path, "/dev/char/", strlen("/dev/char/")) == 0; }

EXPORTED int symlink(const char *target, const char *path) {
    return is_device_link(path) ? 0 : symlinkat(target, AT_FDCWD, path);
}

EXPORTED int remove(const char *path) {
    int (*next)(const char *) = dlsym(RTLD_NEXT, "remove");
    return is_device_link(path) ? 0 : next(path);
}

EXPORTED ssize_t readlink(const char *path, char *target, size_t size) {
    int fd;
    dev_t device = sscanf(path, "/proc/self/fd/%d", &fd) == 1 ? device_of(fd) : 0;
    if (!device) return syscall(SYS_readlinkat, AT_FDCWD, path, target, size);
    if (major(device) == UVM_MAJOR) return snprintf(target, size, "/dev/nvidia-uvm%s", minor(device) ? "-tools" : "");
    if (minor(device) == CONTROL_MINOR) return snprintf(target, size, "/dev/nvidiactl");
    return snprintf(target, size, "/dev/nvidia%u", minor(device));
}

/* These two tell libcuda that the modules are loaded, so that it does not try to load them. */
EXPORTED int access(const char *path, int mode) {
    if (strncmp(path, "/sys/module/nvidia", strlen("/sys/module/nvidia")) == 0) return 0;
    return (int)syscall(SYS_faccessat, AT_FDCWD, path, mode);
}

EXPORTED FILE *fopen(const char *path, const char *mode) {
    static const struct {
        char *path, *text;
    } files[] = {
        {"/proc/devices", "Character devices:\n195 nvidia\n195 nvidiactl\n234 nvidia-uvm\n\n"},
        {"/proc/modules", "nvidia_uvm 1 0 - Live 0\nnvidia 1 0 - Live 0\n"},
        {"/proc/driver/nvidia/params", "ModifyDeviceFiles: 0\n"},
    };
    for (size_t i = 0; i < COUNT(files); i++)
        if (strcmp(path, files[i].path) == 0) return fmemopen(files[i].text, strlen(files[i].text), "r");
    FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return next(path, mode);
}

/* The driver is told which memory to map, and the thread's next mappings of that device show it. */
static _Thread_local struct {
    u32 client, handle;
    int fd;
} to_map;

/* Mapped memory is a shared mapping of the fake's own, of which the program gets another view. */
EXPORTED void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    bool is_device = !(flags & MAP_ANONYMOUS) && device_of(fd);
    if (is_device || flags & MAP_FIXED) trace("mmap %p %#zx protection %d fd %d", address, length, protection, fd);
    if (!is_device) return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    lock_driver();
    struct object *object = fd == to_map.fd ? find_object(to_map.client, to_map.handle) : NULL;
    long mapped;
    if (object && object->memory) {
        int how = MREMAP_MAYMOVE | (flags & MAP_FIXED ? MREMAP_FIXED : 0);
        mapped = syscall(SYS_mremap, content_of(object->memory), 0, length, how, address);
    } else {
        flags = (flags & MAP_FIXED) | MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
        mapped = syscall(SYS_mmap, address, length, protection, flags, -1, 0);
    }
    unlock_driver();
    return (void *)mapped;
}
EXPORTED void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

/* ---- ioctl ---- */

enum escape {
    RM_ALLOC_MEMORY = 0x27,
    RM_FREE = 0x29,
    RM_CONTROL = 0x2a,
    RM_ALLOC = 0x2b,
    RM_DUP_OBJECT = 0x34,
    RM_VID_HEAP_CONTROL = 0x4a,
    RM_MAP_MEMORY = 0x4e,
    CARD_INFO = 0xc8,
    CHECK_VERSION = 0xd2,
    NUMA_INFO = 0xd7,
};

/* Memory of the program's own that it has pinned, or else new memory. */
static void allocate_in_the_oldest_way(void *argument) {
    struct {
        u32 client, parent, handle, class, flags;
        char *address;
        u64 limit;
        u32 status;
    } *call = argument;
    u64 bytes = call->limit + 1;
    call->status = add_memory(call->client, call->parent, &call->handle, call->class, &bytes);
    call->limit = bytes - 1;
    if (call->status == NV_OK && call->class == MEMORY_SYSTEM_OS_DESCRIPTOR)
        find_object(call->client, call->handle)->memory->content = call->address;
}

static void use_heap(void *argument) {
    enum { BY_SIZE = 2, FREE = 3, INFO = 5, BY_PITCH = 6, IN_RANGE = 14, VIRTUAL = 0x80000, IN_HOST_MEMORY = 1 << 25 };
    struct {
        u32 client, parent, function, between[2], status;
        u64 total, free;
        u32 owner, handle, type, flags, attributes[6];
        u64 size_in_range, size;
    } *call = argument;
    u32 attributes = call->attributes[call->function == BY_PITCH ? 2 : 0];
    u32 class = call->flags & VIRTUAL         ? MEMORY_VIRTUAL
                : attributes & IN_HOST_MEMORY ? MEMORY_SYSTEM
                                              : MEMORY_LOCAL_USER;
    u64 *bytes = call->function == IN_RANGE ? &call->size_in_range : &call->size;
    call->status = NV_OK;
    if (call->function == INFO)
        call->total = call->free = HEAP_KIB * 1024ull;
    else if (call->function == FREE)
        call->status = free_object(call->client, call->handle);
    else
        call->status = add_memory(call->client, call->parent, &call->handle, class, bytes);
}

/* False for a layout that it does not know. Most calls begin with a client, a parent and a handle. */
static bool call_resource_manager(enum escape escape, u32 size, void *argument) {
    u32 *words = argument, client = words[0];
    if (escape != RM_CONTROL && escape != RM_ALLOC) trace("escape %#x on %#x", escape, size > 8 ? words[2] : 0);
    switch (escape) {
    case RM_ALLOC: /* The status has another place in the new layout than in the old. */
        if (size != 48 && size != 32) return false;
        words[size == 48 ? 10 : 7] = add_object(client, words[1], &words[2], words[3], ((void **)argument)[2]);
        break;
    case RM_CONTROL: {
        struct control_call *call = argument;
        call->status = control(call);
        trace("control %#x on %#x of %#x: %#x", call->command, call->object, call->client, call->status);
        break;
    }
    case RM_ALLOC_MEMORY: allocate_in_the_oldest_way(argument); break;
    case RM_VID_HEAP_CONTROL: use_heap(argument); break;
    case RM_FREE: words[3] = free_object(client, words[2]); break;
    case RM_DUP_OBJECT: words[6] = duplicate_object(client, words[1], &words[2], words[3], words[4]); break;
    case RM_MAP_MEMORY: {
        static u64 cookies;
        struct {
            u64 before[4], cookie;
            u32 status, flags;
            int fd;
        } *map = argument;
        map->cookie = ++cookies << 30;
        map->status = NV_OK;
        to_map.client = client, to_map.handle = words[2], to_map.fd = map->fd;
        break;
    }
    case CARD_INFO: tell_cards(argument); break;
    case CHECK_VERSION: words[1] = 1; break; /* recognized */
    case NUMA_INFO: words[0] = NONE; break;
    }
    return true;
}

static void call_uvm(unsigned long request, void *argument) {
    enum { MAP_EXTERNAL_ALLOCATION = 33, FREE = 34, MIGRATE = 51, UNMAP_EXTERNAL = 66 };
    enum { ATTRIBUTE_BYTES = 36, MOST_GPUS = 256 };
    struct {
        u64 address, length, offset;
        char attributes[MOST_GPUS][ATTRIBUTE_BYTES];
        u64 attribute_count;
        u32 control_fd, client, handle;
    } *call = argument;
    trace("uvm %lu at %#lx", request, call ? call->address : 0);
    struct {
        u64 before[5], *semaphore;
        u32 value;
    } *migration = argument;
    if (request == MIGRATE && migration->semaphore) *(u32 *)migration->semaphore = migration->value;
    if (request == FREE || request == UNMAP_EXTERNAL) unmap_on_gpu(call->address, NULL);
    struct object *object = request == MAP_EXTERNAL_ALLOCATION ? find_object(call->client, call->handle) : NULL;
    if (object && object->memory) map_on_gpu(call->address, call->length, object->memory, call->offset);
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    dev_t device = device_of(fd);
    if (!device) return (int)syscall(SYS_ioctl, fd, request, argument);
    static atomic_flag was_slow;
    if (has_fault("checkpoint-is-slow") && is_checkpointing() && _IOC_NR(request) == RM_ALLOC &&
        !atomic_flag_test_and_set(&was_slow))
        sleep(3);
    int error = errno;
    bool is_known = true;
    lock_driver();
    if (major(device) == UVM_MAJOR)
        call_uvm(request, argument);
    else
        is_known = call_resource_manager(_IOC_NR(request), _IOC_SIZE(request), argument);
    unlock_driver();
    errno = is_known ? error : EINVAL;
    return is_known ? 0 : -1;
}
