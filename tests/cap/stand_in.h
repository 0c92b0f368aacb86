/* What the stand-in driver offers besides ioctl. */
#pragma once
#include "driver.h"

enum { STAND_IN_CARD_KIB = 83516416, STAND_IN_HEAP_KIB = 83024896 }; /* an H100's */
enum { NV01_MEMORY_SYSTEM = 0x3e };

/* /dev/nvidiactl and /dev/nvidia-uvm. */
int stand_in_control(void);
int stand_in_uvm(void);

/* What this process really holds of a card. */
u64 stand_in_used_kib(u32 card);

/* A client's calls. They go through ioctl, and so through the cap. Each returns the driver's status. */
u32 rm_create(u32 client, u32 parent, u32 *handle, u32 class, void *parameters);
u32 rm_free(u32 client, u32 handle);
u32 rm_open_card(u32 card, u32 *client, u32 device, u32 subdevice);
u32 rm_figures(u32 client, u32 subdevice, u32 *total_kib, u32 *free_kib);
u64 rm_total_kib(const char *uuid);

/* The stand-in libcuda's. */
int cuMemAlloc(u64 bytes);
int cuCtxSynchronize(void);
