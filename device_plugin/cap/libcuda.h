/* What the library sees of CUDA calls, without knowing any of them. */
#pragma once
#include <stdbool.h>

/* Sends some of libcuda's calls to the C library through us. It asks the loader, so the caller must not hold the
 * library's mutex. */
void watch_libcuda(void);

/* Whether this is the code of a libcuda that is being watched. */
bool is_in_libcuda(const void *address);

/* Whether libcuda has started this thread. Its threads park and restore the process, and must never wake it.
 * It makes a system call, so ask it last. */
bool is_libcuda_thread(void);

/* Tells the plugin that the program uses the GPU, unless that was done within the last second. */
void note_work(void);
