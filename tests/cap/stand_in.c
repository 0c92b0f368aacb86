/* A stand-in for NVIDIA's kernel driver, as the definition of ioctl that comes after the cap's.
 *
 * Its cards are the UUIDs in STAND_IN_CARDS, or else in GPULEASE_DEVICES. It keeps books of its own for each process,
 * in the plainest way, to compare the cap's count with. It rounds sizes as the traces beside it show. */
#define _GNU_SOURCE
#include "stand_in.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { INVALID = 0x1f, HANDLES = 1 << 18, CLIENTS = 16, CARDS = 8, FIRST_CLIENT = 0x41d00000 };

struct memory {
    u64 kib;
    u32 card, handles;
};

/* A handle is its own index. */
static struct entry {
    u32 class, parent, card;
    struct memory *memory;
} *clients[CLIENTS];
static u32 highest_handle;
static u64 used_kib[CARDS];
static int control_fd, uvm_fd;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Kept above the numbers that a test closes. */
static int open_device(const char *path, int flags) {
    int low = open(path, flags, 0600), high = fcntl(low, F_DUPFD_CLOEXEC, 100);
    close(low);
    return high;
}

static void forget_everything(void) {
    memset(clients, 0, sizeof clients);
    memset(used_kib, 0, sizeof used_kib);
}

__attribute__((constructor)) static void start(void) {
    control_fd = open_device("/dev/null", O_RDONLY);
    uvm_fd = open_device("nvidia-uvm", O_RDONLY);
    pthread_atfork(NULL, NULL, forget_everything);
}

int stand_in_control(void) { return control_fd; }
int stand_in_uvm(void) { return uvm_fd; }
u64 stand_in_used_kib(u32 card) { return used_kib[card]; }

static const char *uuid_of(u32 card) {
    const char *list = getenv("STAND_IN_CARDS") ? getenv("STAND_IN_CARDS") : getenv("GPULEASE_DEVICES");
    for (; list && card; card--) list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    return list;
}

static struct entry *place_of(u32 client, u32 handle) {
    struct entry *table = client - FIRST_CLIENT < CLIENTS ? clients[client - FIRST_CLIENT] : NULL;
    return !table ? NULL : handle == client ? table : handle && handle < HANDLES ? table + handle : NULL;
}

static struct entry *find(u32 client, u32 handle) {
    struct entry *entry = place_of(client, handle);
    return entry && entry->class ? entry : NULL;
}

static struct entry *add(u32 client, u32 parent, u32 handle, u32 class) {
    struct entry *above = find(client, parent), *entry = place_of(client, handle);
    if (!above || !entry || entry->class) return NULL;
    *entry = (struct entry){class, parent, above->card, NULL};
    if (handle > highest_handle) highest_handle = handle;
    return entry;
}

static u32 allocate(u32 client, u32 parent, u32 handle, u64 *bytes) {
    u64 page = *bytes >= 2 << 20 ? 2 << 20 : 4096, kib = (*bytes + page - 1) / page * page / 1024;
    struct entry *above = find(client, parent), *entry;
    if (above && used_kib[above->card] + kib > STAND_IN_HEAP_KIB) return NV_ERR_NO_MEMORY;
    if (!kib || !(entry = add(client, parent, handle, NV01_MEMORY_LOCAL_USER))) return INVALID;
    if (!(entry->memory = malloc(sizeof *entry->memory))) abort();
    *entry->memory = (struct memory){kib, entry->card, 1};
    used_kib[entry->card] += kib;
    *bytes = kib * 1024;
    return NV_OK;
}

static u32 destroy(u32 client, u32 handle) {
    struct entry *entry = find(client, handle);
    if (!entry) return INVALID;
    for (u32 child = 1; !entry->memory && child <= highest_handle; child++)
        if (find(client, child) && find(client, child)->parent == handle) destroy(client, child);
    if (entry->memory && --entry->memory->handles == 0) {
        used_kib[entry->memory->card] -= entry->memory->kib;
        free(entry->memory);
    }
    *entry = (struct entry){0};
    return NV_OK;
}

static u32 create(NVOS21_PARAMETERS *new) {
    if (new->hClass == NV01_ROOT) {
        u32 number = 0;
        while (number < CLIENTS && find(FIRST_CLIENT + number, FIRST_CLIENT + number)) number++;
        if (number == CLIENTS) return INVALID;
        if (!clients[number] && !(clients[number] = calloc(HANDLES, sizeof **clients))) abort();
        clients[number]->class = new->hClass = NV01_ROOT_CLIENT;
        new->hObjectNew = FIRST_CLIENT + number;
        return NV_OK;
    }
    if (new->hClass == NV01_MEMORY_LOCAL_USER)
        return allocate(new->hRoot, new->hObjectParent, new->hObjectNew,
                        &((NV_MEMORY_ALLOCATION_PARAMS *)new->pAllocParms)->size);
    if (new->hClass == NV01_DEVICE_0 && !uuid_of(*(u32 *)new->pAllocParms)) return INVALID;
    struct entry *entry = add(new->hRoot, new->hObjectParent, new->hObjectNew, new->hClass);
    if (entry && new->hClass == NV01_DEVICE_0) entry->card = *(u32 *)new->pAllocParms;
    return entry ? NV_OK : INVALID;
}

static u32 duplicate(NVOS55_PARAMETERS *copy) {
    struct entry *original = find(copy->hClientSrc, copy->hObjectSrc), *entry;
    if (!original || !original->memory || !(entry = add(copy->hClient, copy->hParent, copy->hObject, original->class)))
        return INVALID;
    entry->memory = original->memory;
    entry->memory->handles++;
    return NV_OK;
}

static void tell_figures(u32 card, NV2080_CTRL_FB_INFO *list, u32 count) {
    for (NV2080_CTRL_FB_INFO *each = list; each < list + count; each++)
        each->data = each->index == NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE   ? STAND_IN_HEAP_KIB - (u32)used_kib[card]
                     : each->index == NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE ? STAND_IN_HEAP_KIB
                                                                          : STAND_IN_CARD_KIB;
}

static u32 control(NVOS54_PARAMETERS *call) {
    struct entry *entry = find(call->hClient, call->hObject);
    NV2080_CTRL_GPU_GET_GID_INFO_PARAMS *id = call->params;
    NV2080_CTRL_FB_GET_INFO_PARAMS *first = call->params;
    NV2080_CTRL_FB_GET_INFO_V2_PARAMS *second = call->params;
    if (!entry || entry->class != NV20_SUBDEVICE_0) return INVALID;
    if (call->cmd == NV2080_CTRL_CMD_GPU_GET_GID_INFO) {
        if (call->paramsSize != sizeof *id || id->flags) return INVALID;
        id->length = (u32)strcspn(uuid_of(entry->card), ",");
        memcpy(id->data, uuid_of(entry->card), id->length);
    }
    if (call->cmd == NV2080_CTRL_CMD_FB_GET_INFO) tell_figures(entry->card, first->fbInfoList, first->fbInfoListSize);
    if (call->cmd == NV2080_CTRL_CMD_FB_GET_INFO_V2)
        tell_figures(entry->card, second->fbInfoList, second->fbInfoListSize);
    return NV_OK;
}

static u32 from_heap(NVOS32_PARAMETERS *heap, u32 flags, u32 attributes, u32 handle, u64 *bytes) {
    if (flags & NVOS32_ALLOC_FLAGS_VIRTUAL || attributes >> ATTR_LOCATION_SHIFT == NVOS32_ATTR_LOCATION_PCI)
        return add(heap->hRoot, heap->hObjectParent, handle, NV01_MEMORY_SYSTEM) ? NV_OK : INVALID;
    return allocate(heap->hRoot, heap->hObjectParent, handle, bytes);
}

#define FROM_HEAP(how) from_heap(heap, (how).flags, (how).attr, (how).hMemory, &(how).size)

static u32 use_heap(NVOS32_PARAMETERS *heap) {
    switch (heap->function) {
    case NVOS32_FUNCTION_ALLOC_SIZE: return FROM_HEAP(heap->data.AllocSize);
    case NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT: return FROM_HEAP(heap->data.AllocTiledPitchHeight);
    case NVOS32_FUNCTION_ALLOC_SIZE_RANGE: return FROM_HEAP(heap->data.AllocSizeRange);
    case NVOS32_FUNCTION_FREE: return destroy(heap->hRoot, heap->data.Free.hMemory);
    case NVOS32_FUNCTION_INFO: heap->total = heap->free = STAND_IN_HEAP_KIB * 1024ULL; return NV_OK;
    default: return INVALID;
    }
}

static bool answer(u32 request, void *argument) {
    NVOS00_PARAMETERS *old = argument;
    switch (request) {
    case RM_REQUEST(NV_ESC_RM_ALLOC, NVOS21_PARAMETERS):
        ((NVOS21_PARAMETERS *)argument)->status = create(argument);
        break;
    case RM_REQUEST(NV_ESC_RM_ALLOC, NVOS64_PARAMETERS):
        ((NVOS64_PARAMETERS *)argument)->status = create(argument);
        break;
    case RM_REQUEST(NV_ESC_RM_FREE, NVOS00_PARAMETERS): old->status = destroy(old->hRoot, old->hObjectOld); break;
    case RM_REQUEST(NV_ESC_RM_DUP_OBJECT, NVOS55_PARAMETERS):
        ((NVOS55_PARAMETERS *)argument)->status = duplicate(argument);
        break;
    case RM_REQUEST(NV_ESC_RM_CONTROL, NVOS54_PARAMETERS):
        ((NVOS54_PARAMETERS *)argument)->status = control(argument);
        break;
    case RM_REQUEST(NV_ESC_RM_VID_HEAP_CONTROL, NVOS32_PARAMETERS):
        ((NVOS32_PARAMETERS *)argument)->status = use_heap(argument);
        break;
    default: return false;
    }
    return true;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (fd >= 0 && fd == uvm_fd && request == UVM_VALIDATE_VA_RANGE) {
        ((UVM_VALIDATE_VA_RANGE_PARAMS *)argument)->rmStatus = NV_OK;
        return 0;
    }
    if (fd != control_fd) return (int)syscall(SYS_ioctl, fd, request, argument);
    pthread_mutex_lock(&mutex);
    bool known = answer((u32)request, argument);
    pthread_mutex_unlock(&mutex);
    if (!known) errno = EINVAL;
    return known ? 0 : -1;
}

u32 rm_create(u32 client, u32 parent, u32 *handle, u32 class, void *parameters) {
    NVOS64_PARAMETERS new = {client, parent, *handle, class, parameters, NULL, 0, 0, INVALID};
    ioctl(control_fd, RM_REQUEST(NV_ESC_RM_ALLOC, new), &new);
    *handle = new.hObjectNew;
    return new.status;
}

u32 rm_free(u32 client, u32 handle) {
    NVOS00_PARAMETERS old = {client, 0, handle, INVALID};
    ioctl(control_fd, RM_REQUEST(NV_ESC_RM_FREE, old), &old);
    return old.status;
}

u32 rm_open_card(u32 card, u32 *client, u32 device, u32 subdevice) {
    u32 status = *client ? NV_OK : rm_create(0, 0, client, NV01_ROOT, NULL);
    status = status ? status : rm_create(*client, *client, &device, NV01_DEVICE_0, &card);
    return status ? status : rm_create(*client, device, &subdevice, NV20_SUBDEVICE_0, NULL);
}

u32 rm_figures(u32 client, u32 subdevice, u32 *total_kib, u32 *free_kib) {
    u32 info[257] = {2, NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE, 0, NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE};
    NVOS54_PARAMETERS call = {client, subdevice, NV2080_CTRL_CMD_FB_GET_INFO_V2, 0, info, sizeof info, INVALID};
    ioctl(control_fd, RM_REQUEST(NV_ESC_RM_CONTROL, call), &call);
    *total_kib = info[2];
    *free_kib = info[4];
    return call.status;
}

u64 rm_total_kib(const char *uuid) {
    u32 card = 0, client = 0, total = 0, left;
    while (uuid_of(card) && strncmp(uuid_of(card), uuid, strlen(uuid)) != 0) card++;
    if (rm_open_card(card, &client, 1, 2) == NV_OK) rm_figures(client, 2, &total, &left);
    rm_free(client, client);
    return total;
}
