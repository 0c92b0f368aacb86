/* The cap. Every allocator of GPU memory meets the kernel driver in ioctl, so that is all that it has to understand.
 * mmap and munmap only tell it when managed memory goes. docs/cap.md says what it holds and what it does not.
 *
 * It is loaded into every process of a container. Any other call goes straight on to the next definition. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "count.h"
#include "mutex.h"
#include "objects.h"

#define EXPORTED __attribute__((visibility("default")))

/* The driver rounds a size up, to this at most. An allocation is charged so much until its real size is known. */
enum { LARGEST_PAGE_KIB = 2048 };

static int (*_Atomic next_ioctl)(int, unsigned long, ...);
static void *(*_Atomic next_mmap)(void *, size_t, int, int, int, off_t);
static void *(*_Atomic next_mmap64)(void *, size_t, int, int, int, off_t);
static int (*_Atomic next_munmap)(void *, size_t);

static void start_afresh(void) {
    forget_mutex();
    forget_objects();
    forget_count();
}

/* dlsym may allocate, so it is not called from mmap. Until this has run, mmap and munmap go to the kernel. */
__attribute__((constructor)) static void start(void) {
    int error = errno;
    next_mmap = dlsym(RTLD_NEXT, "mmap");
    next_mmap64 = dlsym(RTLD_NEXT, "mmap64");
    next_munmap = dlsym(RTLD_NEXT, "munmap");
    pthread_atfork(NULL, NULL, start_afresh);
    errno = error;
}

struct call {
    int fd;
    unsigned long request;
    void *argument;
};

static int forward(struct call call) {
    if (!next_ioctl) next_ioctl = dlsym(RTLD_NEXT, "ioctl");
    return next_ioctl(call.fd, call.request, call.argument);
}

static u64 kib_of(u64 bytes) { return bytes / 1024 + (bytes % 1024 != 0); }

/* Memory under a device that has not told its UUID counts on the grant's first card. */
static int card_of(const struct object *object) {
    while (object && !object->uuid[0]) object = object->parent;
    return object ? card_with_uuid(object->uuid) : 0;
}

/* Keeps the charge with the object. If there is no memory even for that, the charge stays until the process ends. */
static void record(struct object *object, int card, u64 kib) {
    if (!object) return;
    object->card = card;
    object->kib = kib;
}

/* In a parked pod an allocation waits, which wakes the pod, and does not fail. */
static bool charge_once_awake(int card, u64 kib) {
    enum verdict verdict = charge(card, kib);
    if (verdict != MUST_WAIT) return verdict == CHARGED;
    change_flag(A_CALL_WAITS, 1);
    while ((verdict = charge(card, kib)) == MUST_WAIT) nap();
    change_flag(A_CALL_WAITS, -1);
    return verdict == CHARGED;
}

/* The driver may park such a process and then fail to restore it. Nothing tells when the sharing ends. */
static void note_sharing(void) {
    enter();
    change_flag(SHARES_MEMORY, 1);
    leave();
}

struct allocation {
    u32 client, parent, *handle, *status;
    u64 *bytes;
};

static int allocate(struct call call, struct allocation memory) {
    u64 asked = (kib_of(*memory.bytes) + LARGEST_PAGE_KIB - 1) / LARGEST_PAGE_KIB * LARGEST_PAGE_KIB;
    enter();
    int card = card_of(find_object(memory.client, memory.parent));
    bool fits = charge_once_awake(card, asked);
    leave();
    if (!fits) {
        *memory.status = NV_ERR_NO_MEMORY; /* the driver's own answer, so every library takes its usual way out */
        return 0;
    }
    int result = forward(call);
    bool done = result == 0 && *memory.status == NV_OK;
    enter();
    recharge(card, asked, done ? kib_of(*memory.bytes) : 0);
    if (done) {
        struct object *parent = find_object(memory.client, memory.parent);
        record(add_object(memory.client, *memory.handle, parent), card, kib_of(*memory.bytes));
    }
    leave();
    return result;
}

/* CUDA reads a card's size before it asks for its UUID, so we ask as soon as there is a subdevice to ask. */
static void learn_uuid(int fd, u32 client, u32 subdevice) {
    int error = errno;
    NV2080_CTRL_GPU_GET_GID_INFO_PARAMS id = {0};
    NVOS54_PARAMETERS control = {client, subdevice, NV2080_CTRL_CMD_GPU_GET_GID_INFO, 0, &id, sizeof id, 0};
    if (forward((struct call){fd, RM_REQUEST(NV_ESC_RM_CONTROL, control), &control}) == 0 && control.status == NV_OK) {
        enter();
        struct object *object = find_object(client, subdevice);
        if (object && object->parent) memcpy(object->parent->uuid, id.data, sizeof object->uuid - 1);
        leave();
    }
    errno = error;
}

/* Both layouts of this call begin alike. */
static int create(struct call call, u32 *status) {
    NVOS21_PARAMETERS *new = call.argument;
    NV_MEMORY_ALLOCATION_PARAMS *memory = new->pAllocParms;
    u32 class = new->hClass;
    if (class == NV01_MEMORY_LOCAL_USER && memory)
        return allocate(call,
                        (struct allocation){new->hRoot, new->hObjectParent, &new->hObjectNew, status, &memory->size});
    int result = forward(call);
    bool is_client = class == NV01_ROOT || class == NV01_ROOT_NON_PRIV || class == NV01_ROOT_CLIENT;
    if (result != 0 || *status != NV_OK || !(is_client || class == NV01_DEVICE_0 || class == NV20_SUBDEVICE_0))
        return result;
    enter();
    if (is_client)
        add_object(new->hObjectNew, new->hObjectNew, NULL);
    else
        add_object(new->hRoot, new->hObjectNew, find_object(new->hRoot, new->hObjectParent));
    leave();
    if (class == NV20_SUBDEVICE_0) learn_uuid(call.fd, new->hRoot, new->hObjectNew);
    return result;
}

/* The handle is forgotten before the call, since another thread may be given it at once. Its memory stays charged
 * until the driver has let go of it, or the pod's other processes would be let in too early. */
static int destroy(struct call call, u32 client, u32 handle) {
    enter();
    struct object *object = detach_object(find_object(client, handle));
    leave();
    int result = forward(call);
    if (object) {
        enter();
        remove_object(object);
        leave();
    }
    return result;
}

static int duplicate(struct call call) {
    NVOS55_PARAMETERS *copy = call.argument;
    int result = forward(call);
    if (result != 0 || copy->status != NV_OK) return result;
    enter();
    struct object *added = add_object(copy->hClient, copy->hObject, find_object(copy->hClient, copy->hParent));
    struct object *original = find_object(copy->hClientSrc, copy->hObjectSrc);
    bool foreign = !find_object(copy->hClientSrc, copy->hClientSrc);
    bool across_cards = added && original && original->kib && card_of(added) != original->card;
    if (added && original && original != added) share_memory(added, original);
    leave();
    if (foreign || across_cards) note_sharing();
    return result;
}

static bool figures_of(u32 client, u32 handle, u64 *size_kib, u64 *free_kib) {
    enter();
    bool ours = card_figures(card_of(find_object(client, handle)), size_kib, free_kib);
    leave();
    return ours;
}

static u64 least(u64 one, u64 other) { return one < other ? one : other; }

static void show_grant(const NVOS54_PARAMETERS *control, NV2080_CTRL_FB_INFO *list, u32 count) {
    u64 size_kib, free_kib;
    if (!figures_of(control->hClient, control->hObject, &size_kib, &free_kib)) return;
    for (NV2080_CTRL_FB_INFO *each = list; each < list + count; each++) {
        switch (each->index) {
        case NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE: each->data = (u32)least(each->data, size_kib); break;
        case NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB:
        case NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE: each->data = (u32)least(each->data, free_kib); break;
        }
    }
}

static int control(struct call call) {
    NVOS54_PARAMETERS *control = call.argument;
    int result = forward(call);
    if (result != 0 || control->status != NV_OK || !control->params) return result;
    if (control->cmd == NV2080_CTRL_CMD_FB_GET_INFO && control->paramsSize == sizeof(NV2080_CTRL_FB_GET_INFO_PARAMS)) {
        NV2080_CTRL_FB_GET_INFO_PARAMS *info = control->params;
        show_grant(control, info->fbInfoList, info->fbInfoListSize);
    } else if (control->cmd == NV2080_CTRL_CMD_FB_GET_INFO_V2) {
        NV2080_CTRL_FB_GET_INFO_V2_PARAMS *info = control->params;
        if (sizeof *info + info->fbInfoListSize * sizeof *info->fbInfoList <= control->paramsSize)
            show_grant(control, info->fbInfoList, info->fbInfoListSize);
    } else if (control->cmd == NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD ||
               control->cmd == NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD) {
        note_sharing();
    }
    return result;
}

static int allocate_from_heap(struct call call, u32 flags, u32 attributes, u32 *handle, u64 *bytes) {
    NVOS32_PARAMETERS *heap = call.argument;
    if (flags & NVOS32_ALLOC_FLAGS_VIRTUAL || (attributes >> ATTR_LOCATION_SHIFT & 3) == NVOS32_ATTR_LOCATION_PCI)
        return forward(call);
    return allocate(call, (struct allocation){heap->hRoot, heap->hObjectParent, handle, &heap->status, bytes});
}

#define FROM_HEAP(call, how) allocate_from_heap(call, (how).flags, (how).attr, &(how).hMemory, &(how).size)

/* The older way to allocate, which graphics may use. */
static int use_heap(struct call call) {
    NVOS32_PARAMETERS *heap = call.argument;
    switch (heap->function) {
    case NVOS32_FUNCTION_ALLOC_SIZE: return FROM_HEAP(call, heap->data.AllocSize);
    case NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT: return FROM_HEAP(call, heap->data.AllocTiledPitchHeight);
    case NVOS32_FUNCTION_ALLOC_SIZE_RANGE: return FROM_HEAP(call, heap->data.AllocSizeRange);
    case NVOS32_FUNCTION_FREE: return destroy(call, heap->hRoot, heap->data.Free.hMemory);
    }
    u64 size_kib, free_kib;
    int result = forward(call);
    if (heap->function == NVOS32_FUNCTION_INFO && result == 0 && heap->status == NV_OK &&
        figures_of(heap->hRoot, heap->hObjectParent, &size_kib, &free_kib)) {
        heap->total = least(heap->total, size_kib * 1024);
        heap->free = least(heap->free, free_kib * 1024);
    }
    return result;
}

/* The UVM driver's requests are bare numbers, which any other driver may use too. */
static bool is_uvm(int fd) {
    static const char ending[] = "/nvidia-uvm";
    char link[32], path[512];
    int error = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t start = readlink(link, path, sizeof path) - (ssize_t)strlen(ending);
    errno = error;
    return start >= 0 && memcmp(path + start, ending, strlen(ending)) == 0;
}

/* CUDA maps managed memory, and then has the UVM driver validate the range. It can move to any card, and counts on all.
 */
static int validate_range(struct call call) {
    UVM_VALIDATE_VA_RANGE_PARAMS *range = call.argument;
    int result = forward(call);
    if (result != 0 || !is_uvm(call.fd) || range->rmStatus != NV_OK) return result;
    enter();
    if (!is_managed(range->base)) {
        if (charge_once_awake(EVERY_CARD, kib_of(range->length)))
            record(add_managed(range->base), EVERY_CARD, kib_of(range->length));
        else
            range->rmStatus = NV_ERR_NO_MEMORY;
    }
    leave();
    return result;
}

EXPORTED int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    struct call call = {fd, request, va_arg(arguments, void *)};
    va_end(arguments);
    /* The kernel too reads only the low half, and some callers pass a negative int. */
    switch (call.argument ? (u32)request : 0) {
    case RM_REQUEST(NV_ESC_RM_ALLOC, NVOS21_PARAMETERS):
        return create(call, &((NVOS21_PARAMETERS *)call.argument)->status);
    case RM_REQUEST(NV_ESC_RM_ALLOC, NVOS64_PARAMETERS):
        return create(call, &((NVOS64_PARAMETERS *)call.argument)->status);
    case RM_REQUEST(NV_ESC_RM_FREE, NVOS00_PARAMETERS): {
        NVOS00_PARAMETERS *old = call.argument;
        return destroy(call, old->hRoot, old->hObjectOld);
    }
    case RM_REQUEST(NV_ESC_RM_DUP_OBJECT, NVOS55_PARAMETERS): return duplicate(call);
    case RM_REQUEST(NV_ESC_RM_CONTROL, NVOS54_PARAMETERS): return control(call);
    case RM_REQUEST(NV_ESC_RM_VID_HEAP_CONTROL, NVOS32_PARAMETERS): return use_heap(call);
    case UVM_VALIDATE_VA_RANGE: return validate_range(call);
    default: return forward(call);
    }
}

/* Before the call, since another thread may be given the address at once. */
static void unmapping(void *address, size_t length) {
    if (!has_managed() || has_mutex()) return;
    enter();
    remove_managed((u64)address, length);
    leave();
}

EXPORTED int munmap(void *address, size_t length) {
    unmapping(address, length);
    return next_munmap ? next_munmap(address, length) : (int)syscall(SYS_munmap, address, length);
}

EXPORTED void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (flags & MAP_FIXED) unmapping(address, length);
    if (!next_mmap) return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    return next_mmap(address, length, protection, flags, fd, offset);
}

EXPORTED void *mmap64(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (flags & MAP_FIXED) unmapping(address, length);
    if (!next_mmap64) return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    return next_mmap64(address, length, protection, flags, fd, offset);
}
