/* The requests to the kernel driver that lead to GPU memory, or that tell whether the process can be parked. */
#define _GNU_SOURCE
#include "requests.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "libcuda.h"
#include "mappings.h"
#include "mutex.h"
#include "objects.h"
#include "pod.h"

/* The driver rounds a size up, to this at most. An allocation is charged so much until its real size is known. */
enum { LARGEST_PAGE_KIB = 2048 };

/* A restore gives libcuda a new descriptor and a new client, with the old handles under it. */
static struct {
    int fd;
    u32 client;
} restored;

/* libcuda begins a context with a group of channels, and has all that it needs once it has made a debugger. */
static OF_THIS_THREAD bool is_making_context;

/* Memory under a device that has not told its UUID counts on the grant's first card. */
static int card_of(const struct object *object) {
    while (object && !object->uuid[0]) object = object->parent;
    return object ? card_with_uuid(object->uuid) : 0;
}

/* The driver may park such a process and then fail to restore it. Nothing tells when the sharing ends. */
static void note_sharing(void) {
    enter();
    change_flag(SHARES_MEMORY, 1);
    leave();
}

/* A pool grows by several pieces, which it then maps. If one is refused, it may keep the earlier ones unmapped, and a
 * checkpoint fails on those. This numbers the pieces that the thread has allocated since it last mapped any, or is 0.
 */
static OF_THIS_THREAD u64 unmapped_batch;
static u64 batches;

static void flag_unmapped_batch(const struct object *device) {
    for (struct object *piece = device && unmapped_batch ? device->first_child : NULL; piece;
         piece = piece->next_sibling)
        if (piece->batch == unmapped_batch && piece->flag == NO_FLAG) set_flag_of(piece, HAS_UNFINISHED_ALLOCATION);
    unmapped_batch = 0;
}

/* The kernel does the reading, since this request does not tell its size and is shorter under an old driver. */
static void note_mapped(const UVM_MAP_EXTERNAL_ALLOCATION_PARAMS *map) {
    u32 client_and_handle[2];
    struct iovec ours = {client_and_handle, sizeof client_and_handle}, theirs = {(void *)&map->hClient, ours.iov_len};
    unmapped_batch = 0;
    enter();
    if (is_up(HAS_UNFINISHED_ALLOCATION) && process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) > 0) {
        struct object *piece = find_object(client_and_handle[0], client_and_handle[1]);
        if (piece && piece->flag == HAS_UNFINISHED_ALLOCATION) set_flag_of(piece, NO_FLAG);
    }
    leave();
}

struct allocation {
    u32 client, parent, *handle, *status;
    u64 *size;
    bool size_is_limit; /* it is then one less than the bytes */
};

static int allocate(struct call call, struct allocation memory) {
    u64 asked = kib_of(*memory.size + memory.size_is_limit);
    asked = (asked + LARGEST_PAGE_KIB - 1) / LARGEST_PAGE_KIB * LARGEST_PAGE_KIB;
    note_work();
    enter();
    int card = card_of(find_object(memory.client, memory.parent));
    bool fits = charge(card, asked);
    leave();
    /* A refusal is the driver's own answer, so that every library takes its usual way out. */
    int result = fits ? forward(call) : 0;
    if (!fits) *memory.status = NV_ERR_NO_MEMORY;
    u64 got = result == 0 && *memory.status == NV_OK ? kib_of(*memory.size + memory.size_is_limit) : 0;
    enter();
    if (fits) recharge(card, asked, got);
    struct object *parent = find_object(memory.client, memory.parent);
    if (!got) flag_unmapped_batch(parent);
    /* If the host has no memory even for the object, the charge stays until the process ends. */
    struct object *object = got ? add_object(memory.client, *memory.handle, parent) : NULL;
    if (object) {
        object->card = card;
        object->kib = got;
        if (!unmapped_batch) unmapped_batch = ++batches;
        object->batch = unmapped_batch;
        /* Graphics, OpenCL and video have libraries of their own, whose work takes none of libcuda's locks. */
        if (!is_in_libcuda(call.caller)) set_flag_of(object, CALLS_ARE_UNSEEN);
        if (pod_mode() == RESTORING && is_libcuda_thread()) {
            restored.fd = call.fd;
            restored.client = memory.client;
        }
    }
    leave();
    return result;
}

/* A checkpoint takes away the host memory that the driver has allocated, and so kills CPU code that touches it. Such
 * memory is therefore flagged until `map_memory` finds that it is libcuda's own. */
static void note_host_memory(const NVOS21_PARAMETERS *new) {
    const NV_MEMORY_ALLOCATION_PARAMS *memory = new->pAllocParms;
    enter();
    struct object *object = add_object(new->hRoot, new->hObjectNew, find_object(new->hRoot, new->hObjectParent));
    if (object) object->is_write_combined = memory->attr >> ATTR_COHERENCY_SHIFT == NVOS32_ATTR_COHERENCY_WRITE_COMBINE;
    if (!is_making_context && !is_libcuda_thread()) set_flag_of(object, HAS_DRIVER_HOST_MEMORY);
    leave();
}

/* libcuda maps its own host memory under the handle that it was made with, and needs no write-combined memory beyond
 * a context's. What cuMemCreate makes is mapped under a second handle, or not at all. */
static int map_memory(struct call call) {
    const nv_ioctl_nvos33_parameters_with_fd *map = call.argument;
    enter();
    struct object *object = find_object(map->params.hClient, map->params.hMemory);
    bool is_write_combined = object && object->is_write_combined;
    if (object && object->flag == HAS_DRIVER_HOST_MEMORY && !is_write_combined && object->next_twin == object)
        set_flag_of(object, NO_FLAG);
    leave();
    announce_mapping(is_write_combined);
    return forward(call);
}

/* CUDA reads a card's size before it asks for its UUID, so we ask as soon as there is a subdevice to ask. */
static void learn_uuid(int fd, u32 client, u32 subdevice) {
    int error = errno;
    NV2080_CTRL_GPU_GET_GID_INFO_PARAMS id = {0};
    NVOS54_PARAMETERS control = {client, subdevice, NV2080_CTRL_CMD_GPU_GET_GID_INFO, 0, &id, sizeof id, 0};
    if (forward((struct call){fd, RM_REQUEST(NV_ESC_RM_CONTROL, control), &control, NULL}) == 0 &&
        control.status == NV_OK) {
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
    bool is_client = class == NV01_ROOT || class == NV01_ROOT_NON_PRIV || class == NV01_ROOT_CLIENT;
    if (is_client) {
        find_pod();
        watch_libcuda();
    }
    if (class == NV01_MEMORY_LOCAL_USER && memory)
        return allocate(
            call, (struct allocation){new->hRoot, new->hObjectParent, &new->hObjectNew, status, &memory->size, false});
    if (class == KEPLER_CHANNEL_GROUP_A || class == GT200_DEBUGGER) is_making_context = class != GT200_DEBUGGER;
    int result = forward(call);
    if (result != 0 || *status != NV_OK) return result;
    if (class == NV01_MEMORY_SYSTEM && memory) note_host_memory(new);
    if (!is_client && class != NV01_DEVICE_0 && class != NV20_SUBDEVICE_0) return result;
    enter();
    if (is_client)
        add_object(new->hObjectNew, new->hObjectNew, NULL);
    else
        add_object(new->hRoot, new->hObjectNew, find_object(new->hRoot, new->hObjectParent));
    leave();
    if (class == NV20_SUBDEVICE_0) learn_uuid(call.fd, new->hRoot, new->hObjectNew);
    return result;
}

/* CUDA uses this call only to pin the program's own memory, but it can allocate video memory too. */
static int create_memory(struct call call) {
    nv_ioctl_nvos02_parameters_with_fd *new = call.argument;
    if (new->params.hClass != NV01_MEMORY_LOCAL_USER) return forward(call);
    return allocate(call, (struct allocation){new->params.hRoot, new->params.hObjectParent, &new->params.hObjectNew,
                                              &new->params.status, &new->params.limit, true});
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
    for (NV2080_CTRL_FB_INFO *figure = list; figure < list + count; figure++) {
        switch (figure->index) {
        case NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE:
        case NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE: figure->data = (u32)least(figure->data, size_kib); break;
        case NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB:
        case NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE: figure->data = (u32)least(figure->data, free_kib); break;
        }
    }
}

/* Calls such as cuMemGetInfo take no lock, and so ask about a card that a checkpoint has closed. They wait here, and
 * ask again once it has been restored. */
static int ask_once_awake(struct call call) {
    NVOS54_PARAMETERS *control = call.argument;
    int result = forward(call);
    u32 class = control->cmd >> 16;
    bool is_about_card = class == NV01_ROOT || class == NV01_DEVICE_0 || class == NV20_SUBDEVICE_0;
    bool failed = result != 0 || control->status != NV_OK;
    if (!failed || !is_about_card || !is_in_libcuda(call.caller) || is_libcuda_thread()) return result;
    bool is_client = control->hObject == control->hClient;
    enter();
    bool is_closed = result != 0 || !find_object(control->hClient, control->hObject);
    if (is_closed) wait_until_awake();
    bool is_back = is_closed && find_object(restored.client, is_client ? restored.client : control->hObject);
    if (is_back) {
        call.fd = restored.fd;
        control->hClient = restored.client;
        if (is_client) control->hObject = restored.client;
    }
    leave();
    return is_back ? forward(call) : result;
}

static int control(struct call call) {
    NVOS54_PARAMETERS *control = call.argument;
    int result = ask_once_awake(call);
    if (result != 0 || control->status != NV_OK || !control->params) return result;
    if (control->cmd == NV2080_CTRL_CMD_FB_GET_INFO && control->paramsSize == sizeof(NV2080_CTRL_FB_GET_INFO_PARAMS)) {
        NV2080_CTRL_FB_GET_INFO_PARAMS *info = control->params;
        show_grant(control, info->fbInfoList, info->fbInfoListSize);
    } else if (control->cmd == NV2080_CTRL_CMD_FB_GET_INFO_V2) {
        NV2080_CTRL_FB_GET_INFO_V2_PARAMS *info = control->params;
        bool has_count = control->paramsSize >= sizeof *info;
        if (has_count && sizeof *info + info->fbInfoListSize * sizeof *info->fbInfoList <= control->paramsSize)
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
    return allocate(call, (struct allocation){heap->hRoot, heap->hObjectParent, handle, &heap->status, bytes, false});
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

int serve(struct call call) {
    /* The kernel too reads only the low half, and some callers pass a negative int. */
    switch (call.argument ? (u32)call.request : 0) {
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
    case RM_REQUEST(NV_ESC_RM_ALLOC_MEMORY, nv_ioctl_nvos02_parameters_with_fd): return create_memory(call);
    case RM_REQUEST(NV_ESC_RM_MAP_MEMORY, nv_ioctl_nvos33_parameters_with_fd): return map_memory(call);
    case RM_REQUEST(NV_ESC_RM_SHARE, NVOS57_PARAMETERS): note_sharing(); return forward(call);
    /* The UVM driver's requests are bare numbers, which any other driver may use too. */
    case UVM_MAP_EXTERNAL_ALLOCATION:
        if (is_in_libcuda(call.caller)) note_mapped(call.argument);
        return forward(call);
    case UVM_ALLOC_SEMAPHORE_POOL:
        if (is_in_libcuda(call.caller)) announce_semaphores(((UVM_ALLOC_SEMAPHORE_POOL_PARAMS *)call.argument)->base);
        return forward(call);
    default: return forward(call);
    }
}
