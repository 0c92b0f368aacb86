/* What libcuda maps into the process. The caller does not hold the library's mutex. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "driver.h"

/* libcuda calls these in place of mmap and munmap. */
void *map_for_libcuda(void *address, size_t length, int protection, int flags, int fd, off_t offset);
int unmap_for_libcuda(void *address, size_t length);

/* The thread has told the driver what it is about to map. */
void announce_semaphores(u64 address);
void announce_mapping(bool is_write_combined);
