#pragma once
#include "../../../device_plugin/cap/driver.h"

#pragma GCC visibility push(default)

int rm_control_file(void);

/* Each returns the driver's status. */
u32 rm_create(u32 client, u32 parent, u32 *handle, u32 class, void *parameters);
u32 rm_free(u32 client, u32 handle);
u32 rm_open_card(u32 card, u32 *client, u32 device, u32 subdevice);
u32 rm_figures(u32 client, u32 subdevice, u32 *total_kib, u32 *free_kib);

/* The size that this process is shown for a card. */
u64 rm_total_kib(const char *uuid);
/* What it really holds of one. */
u64 fake_used_kib(u32 card);

#pragma GCC visibility pop
