/* A client of the driver, for tests that make requests which libcuda never does. They go through ioctl, and so through
 * the cap. */
#define _GNU_SOURCE
#include "client.h"

#include <fcntl.h>
#include <string.h>

#define NONE 0xffffffffu

const char *uuid_of(u32 card);

int rm_control_file(void) {
    static _Atomic int file;
    return file ? file : (file = open("/dev/nvidiactl", O_RDWR));
}

u32 rm_create(u32 client, u32 parent, u32 *handle, u32 class, void *parameters) {
    NVOS64_PARAMETERS new = {client, parent, *handle, class, parameters, NULL, 0, 0, NONE};
    ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_ALLOC, new), &new);
    *handle = new.hObjectNew;
    return new.status;
}

u32 rm_free(u32 client, u32 handle) {
    NVOS00_PARAMETERS old = {client, 0, handle, NONE};
    ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_FREE, old), &old);
    return old.status;
}

u32 rm_open_card(u32 card, u32 *client, u32 device, u32 subdevice) {
    u32 status = *client ? NV_OK : rm_create(0, 0, client, NV01_ROOT, NULL);
    status = status ? status : rm_create(*client, *client, &device, NV01_DEVICE_0, &card);
    return status ? status : rm_create(*client, device, &subdevice, NV20_SUBDEVICE_0, NULL);
}

u32 rm_figures(u32 client, u32 subdevice, u32 *total_kib, u32 *free_kib) {
    u32 info[257] = {2, NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE, 0, NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE};
    NVOS54_PARAMETERS call = {client, subdevice, NV2080_CTRL_CMD_FB_GET_INFO_V2, 0, info, sizeof info, NONE};
    ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_CONTROL, call), &call);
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
