#define _GNU_SOURCE
#include "pod.h"

#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT = 1 };

static const char *_Atomic own_path;
static const struct limits *_Atomic limits;

static int remember_if_ours(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
        if (segment->p_type == PT_DYNAMIC && library->dlpi_addr + segment->p_vaddr == (uintptr_t)_DYNAMIC)
            own_path = library->dlpi_name;
    return own_path != NULL;
}

void find_pod(void) {
    if (!own_path) dl_iterate_phdr(remember_if_ours, NULL);
}

int open_pod_file(const char *name, int flags) {
    char path[PATH_MAX];
    const char *last_slash = own_path ? strrchr(own_path, '/') : NULL;
    if (!last_slash) return -1;
    snprintf(path, sizeof path, "%.*s/%s", (int)(last_slash - own_path), own_path, name);
    return open(path, flags | O_CLOEXEC);
}

static void *map_pod_file(const char *name, size_t size) {
    int fd = open_pod_file(name, O_RDONLY);
    if (fd < 0) return NULL;
    struct stat status;
    bool whole = fstat(fd, &status) == 0 && status.st_size >= (off_t)size;
    void *mapped = whole ? mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    close(fd);
    return mapped == MAP_FAILED ? NULL : mapped;
}

const struct limits *pod_limits(void) {
    if (limits) return limits;
    struct limits *mapped = map_pod_file("limits", sizeof *limits);
    if (mapped && mapped->format == FORMAT && mapped->cards <= MAX_CARDS)
        limits = mapped;
    else if (mapped)
        munmap(mapped, sizeof *limits);
    return limits;
}

const struct answers *pod_answers(void) {
    static const struct answers *answers;
    if (!answers) answers = map_pod_file("answers", sizeof *answers);
    return answers;
}

enum mode pod_mode(void) { return limits ? limits->mode : AWAKE; }

/* A pipe that is opened for reading too never raises SIGPIPE. */
bool send_to_plugin(const char *pipe, const void *bytes, size_t size) {
    int fd = open_pod_file(pipe, O_RDWR | O_NONBLOCK);
    if (fd < 0) return false;
    ssize_t written = write(fd, bytes, size);
    close(fd);
    return written > 0;
}

void tell_plugin(const char *pipe) { send_to_plugin(pipe, "", 1); }
