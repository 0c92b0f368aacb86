/* Sends the library seeded nonsense in the shape of the driver's requests, over a driver that answers at random.
 * It takes the place of main.c. Usage: fuzz SEED CALLS. In the end it frees everything, and waits for a line. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../device_plugin/cap/driver.h"
#include "../../device_plugin/cap/requests.h"

/* So few that handles keep being used twice, freed twice, and made their own parents. */
enum { CLIENTS = 4, HANDLES = 8 };

#define ONE_OF(...) ((const u32[]){__VA_ARGS__}[below(sizeof((const u32[]){__VA_ARGS__}) / sizeof(u32))])

static u32 *status; /* of the call that is under way */
static u64 *size;

static u32 below(u64 bound) { return (u32)((u64)random() % bound); }
static u32 client(void) { return 1 + below(CLIENTS - 1); }
static u32 handle(void) { return 1 + below(HANDLES - 1); }

static u64 any_size(void) {
    u64 bits = (u64)random() << 33 ^ (u64)random() << 11 ^ (u64)random();
    return below(8) ? bits >> (38 + below(26)) : below(2) ? bits : ~(u64)below(4096);
}

/* Each argument has a block of its own size, so that the sanitizer sees any reach beyond it. */
static void *noise(size_t bytes) {
    unsigned char *block = malloc(bytes);
    for (size_t at = 0; at < bytes; at++) block[at] = below(2) ? (unsigned char)random() : 0;
    return block;
}

int forward(struct call call) {
    NVOS54_PARAMETERS *control = call.argument;
    if ((u32)call.request == RM_REQUEST(NV_ESC_RM_CONTROL, *control) &&
        control->cmd == NV2080_CTRL_CMD_GPU_GET_GID_INFO) {
        NV2080_CTRL_GPU_GET_GID_INFO_PARAMS *id = control->params;
        memset(id->data, 'x', sizeof id->data);
        if (below(4)) sprintf(id->data, "GPU-%08x-0000-4000-8000-5eed00000000", below(3));
        control->status = NV_OK;
        return 0;
    }
    *status = below(8) ? NV_OK : NV_ERR_NO_MEMORY;
    /* No card has a TiB, so no driver grants one. */
    if (size && *size >> 40) *status = NV_ERR_NO_MEMORY;
    return below(16) ? 0 : -1;
}

static void send(u32 request, void *argument, u32 *its_status, u64 *its_size) {
    status = its_status, size = its_size;
    serve((struct call){3, request, argument, NULL});
    free(argument);
}

static void create(void) {
    NVOS64_PARAMETERS *new = noise(sizeof *new);
    NV_MEMORY_ALLOCATION_PARAMS *memory = noise(sizeof *memory);
    memory->size = any_size();
    new->hClass = ONE_OF(NV01_ROOT_CLIENT, NV01_DEVICE_0, NV20_SUBDEVICE_0, NV01_MEMORY_SYSTEM, NV01_MEMORY_LOCAL_USER,
                         NV01_MEMORY_LOCAL_USER, KEPLER_CHANNEL_GROUP_A, GT200_DEBUGGER, below(1 << 16) | 0x100);
    new->hRoot = client(), new->hObjectParent = handle();
    new->hObjectNew = new->hClass == NV01_ROOT_CLIENT ? client() : handle();
    new->pAllocParms = below(16) ? memory : NULL;
    send(RM_REQUEST(NV_ESC_RM_ALLOC, *new), new, &new->status, &memory->size);
    free(memory);
}

static void destroy(u32 of_client, u32 object) {
    NVOS00_PARAMETERS *old = noise(sizeof *old);
    old->hRoot = of_client, old->hObjectOld = object;
    send(RM_REQUEST(NV_ESC_RM_FREE, *old), old, &old->status, NULL);
}

static void duplicate(void) {
    NVOS55_PARAMETERS *copy = noise(sizeof *copy);
    *copy = (NVOS55_PARAMETERS){client(), handle(), handle(), client(), handle(), 0, 0};
    send(RM_REQUEST(NV_ESC_RM_DUP_OBJECT, *copy), copy, &copy->status, NULL);
}

static void ask(void) {
    NVOS54_PARAMETERS *control = noise(sizeof *control);
    NV2080_CTRL_FB_GET_INFO_PARAMS first = {below(8), NULL};
    first.fbInfoList = noise(first.fbInfoListSize * sizeof *first.fbInfoList);
    u32 bytes = below(64);
    u32 *second = noise(bytes);
    if (bytes >= sizeof *second && below(2)) *second = below(10);
    control->hClient = client(), control->hObject = handle();
    control->cmd = ONE_OF(NV2080_CTRL_CMD_FB_GET_INFO, NV2080_CTRL_CMD_FB_GET_INFO_V2,
                          NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD, below(1 << 16));
    bool is_first = control->cmd == NV2080_CTRL_CMD_FB_GET_INFO;
    control->params = !below(16) ? NULL : is_first ? (void *)&first : second;
    control->paramsSize = is_first ? sizeof first : bytes;
    send(RM_REQUEST(NV_ESC_RM_CONTROL, *control), control, &control->status, NULL);
    free(first.fbInfoList), free(second);
}

static void use_heap(void) {
    NVOS32_PARAMETERS *heap = noise(sizeof *heap);
    heap->hRoot = client(), heap->hObjectParent = handle(), heap->data.Free.hMemory = handle();
    heap->function = below(16);
    u64 *bytes = heap->function == NVOS32_FUNCTION_ALLOC_SIZE         ? &heap->data.AllocSize.size
                 : heap->function == NVOS32_FUNCTION_ALLOC_SIZE_RANGE ? &heap->data.AllocSizeRange.size
                                                                      : &heap->data.AllocTiledPitchHeight.size;
    *bytes = any_size();
    send(RM_REQUEST(NV_ESC_RM_VID_HEAP_CONTROL, *heap), heap, &heap->status, bytes);
}

static void create_memory(void) {
    nv_ioctl_nvos02_parameters_with_fd *new = noise(sizeof *new);
    new->params.hRoot = client(), new->params.hObjectParent = handle(), new->params.hObjectNew = handle();
    new->params.hClass = ONE_OF(NV01_MEMORY_LOCAL_USER, NV01_MEMORY_SYSTEM), new->params.limit = any_size();
    send(RM_REQUEST(NV_ESC_RM_ALLOC_MEMORY, *new), new, &new->params.status, &new->params.limit);
}

static void map_memory(void) {
    nv_ioctl_nvos33_parameters_with_fd *map = noise(sizeof *map);
    map->params.hClient = client(), map->params.hMemory = handle();
    send(RM_REQUEST(NV_ESC_RM_MAP_MEMORY, *map), map, &map->params.status, NULL);
}

/* Another driver's request, or one of a layout that has changed, with an argument that must not be looked at. */
static void send_unknown(void) {
    static u32 unused;
    send(below(2) ? below(128) : RM_REQUEST(below(128), u32), noise(1), &unused, NULL);
}

static void destroy_any(void) { destroy(client(), handle()); }

__attribute__((visibility("default"))) int main(int count, char **arguments) {
    void (*const steps[])(void) = {create, create,   create,        destroy_any, duplicate,
                                   ask,    use_heap, create_memory, map_memory,  send_unknown};
    if (count != 3) return 2;
    srandom((unsigned)atoi(arguments[1]));
    NVOS64_PARAMETERS *first = calloc(1, sizeof *first); /* a client, by which the library finds its pod */
    first->hObjectNew = client();
    send(RM_REQUEST(NV_ESC_RM_ALLOC, *first), first, &first->status, NULL);
    for (int calls = atoi(arguments[2]); calls > 0; calls--) steps[below(sizeof steps / sizeof *steps)]();
    for (u32 each = 0; each < CLIENTS * HANDLES; each++) destroy(each / HANDLES, each % HANDLES);
    puts("freed");
    fflush(stdout);
    getchar();
    return 0;
}
