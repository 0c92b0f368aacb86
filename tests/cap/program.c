/* A program that makes its own requests to the fake driver. It reads a command a line, and answers each with a line of
 * numbers.
 *
 * Card N is open as device 2N+1 with subdevice 2N+2, so other handles start at 100. Sizes are bytes. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../support/libcuda/client.h"

enum { THREADS = 4, HANDLES_EACH = 40, UNTOUCHED = 4242 };

typedef unsigned long long number;

/* The cap knows only the start of these, and the driver writes to more. */
struct memory_parameters {
    NV_MEMORY_ALLOCATION_PARAMS start;
    u64 rest[8];
};

static u32 client, cards;

static u32 device_of(number card) { return 2 * (u32)card + 1; }

static void open_cards(void) {
    for (client = cards = 0; rm_open_card(cards, &client, device_of(cards), device_of(cards) + 1) == NV_OK;) cards++;
}

static u32 allocate(u32 parent, u32 handle, u32 class, u64 *bytes) {
    struct memory_parameters memory = {.start.size = *bytes};
    u32 status = rm_create(client, parent, &handle, class, &memory);
    *bytes = memory.start.size;
    return status;
}

static u32 allocate_shortly(u32 parent, u32 handle, u64 bytes) {
    struct memory_parameters memory = {.start.size = bytes};
    NVOS21_PARAMETERS new = {client, parent, handle, NV01_MEMORY_LOCAL_USER, &memory, 0, 1};
    ioctl(rm_control_file(), (unsigned long)(long)(int)RM_REQUEST(NV_ESC_RM_ALLOC, new), &new);
    return new.status;
}

#define FILL(how) ((how).hMemory = handle, (how).size = bytes, (how).flags = flags, (how).attr = attributes)

static NVOS32_PARAMETERS use_heap(u32 parent, u32 handle, u64 bytes, u32 function, u32 flags, u32 attributes) {
    NVOS32_PARAMETERS heap = {.hRoot = client, .hObjectParent = parent, .function = function, .status = 1};
    if (function == NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT)
        FILL(heap.data.AllocTiledPitchHeight);
    else if (function == NVOS32_FUNCTION_ALLOC_SIZE_RANGE)
        FILL(heap.data.AllocSizeRange);
    else
        FILL(heap.data.AllocSize);
    ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_VID_HEAP_CONTROL, heap), &heap);
    return heap;
}

static u32 duplicate(u32 parent, u32 handle, u32 original) {
    NVOS55_PARAMETERS copy = {client, parent, handle, client, original, 0, 1};
    ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_DUP_OBJECT, copy), &copy);
    return copy.status;
}

/* The threads share their handles, and take turns with each. */
static void *churn(void *argument) {
    unsigned seed = *(unsigned *)argument;
    for (int step = 0; step < 1500; step++) {
        u32 parent = device_of((u32)rand_r(&seed) % cards),
            handle = 100 + (u32)rand_r(&seed) % (THREADS * HANDLES_EACH);
        static pthread_mutex_t owners[THREADS * HANDLES_EACH];
        u64 bytes = 1 + (u64)rand_r(&seed) % (40 << 20);
        u32 total, left;
        pthread_mutex_lock(&owners[handle - 100]);
        switch (rand_r(&seed) % 6) {
        case 0: allocate(parent, handle, NV01_MEMORY_LOCAL_USER, &bytes); break;
        case 1: use_heap(parent, handle, bytes, NVOS32_FUNCTION_ALLOC_SIZE, 0, 0); break;
        case 2: rm_figures(client, parent + 1, &total, &left); break;
        default: rm_free(client, handle);
        }
        pthread_mutex_unlock(&owners[handle - 100]);
    }
    return NULL;
}

static void churn_in_threads(unsigned seed) {
    pthread_t threads[THREADS];
    unsigned seeds[THREADS];
    for (unsigned i = 0; i < THREADS; i++) {
        seeds[i] = seed * THREADS + i;
        pthread_create(&threads[i], NULL, churn, &seeds[i]);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

#define IS(name) (strcmp(command, name) == 0)

static void obey(const char *command, const number *n, char **argv) {
    u64 bytes = n[2];
    u32 total, left;
    if (IS("alloc") || IS("host")) { /* CARD HANDLE BYTES */
        errno = UNTOUCHED;
        u32 status =
            allocate(device_of(n[0]), (u32)n[1], IS("host") ? NV01_MEMORY_SYSTEM : NV01_MEMORY_LOCAL_USER, &bytes);
        if (errno != UNTOUCHED) abort();
        printf("%u %llu", status, (number)bytes);
    } else if (IS("alloc-shortly")) { /* CARD HANDLE BYTES */
        printf("%u", allocate_shortly(device_of(n[0]), (u32)n[1], bytes));
    } else if (IS("alloc-oldest")) { /* CARD HANDLE BYTES */
        nv_ioctl_nvos02_parameters_with_fd new = {
            {client, device_of(n[0]), (u32)n[1], NV01_MEMORY_LOCAL_USER, 0, 0, bytes - 1, 1}, -1};
        ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_ALLOC_MEMORY, new), &new);
        printf("%u", new.params.status);
    } else if (IS("alloc-many")) { /* CARD FIRST BYTES COUNT */
        number done = 0;
        while (done < n[3] && allocate_shortly(device_of(n[0]), (u32)(n[1] + done), bytes) == NV_OK) done++;
        printf("%llu", done);
    } else if (IS("heap")) { /* CARD HANDLE BYTES FUNCTION FLAGS ATTRIBUTES */
        NVOS32_PARAMETERS heap = use_heap(device_of(n[0]), (u32)n[1], bytes, (u32)n[3], (u32)n[4], (u32)n[5]);
        printf("%u %llu %llu", heap.status, (number)heap.total, (number)heap.free);
    } else if (IS("dup")) { /* CARD HANDLE ORIGINAL */
        printf("%u", duplicate(device_of(n[0]), (u32)n[1], (u32)n[2]));
    } else if (IS("free")) { /* HANDLE */
        printf("%u", rm_free(client, (u32)n[0]));
    } else if (IS("reset")) {
        rm_free(client, client);
        open_cards();
    } else if (IS("figures")) { /* CARD */
        rm_figures(client, device_of(n[0]) + 1, &total, &left);
        printf("%u %u", total, left);
    } else if (IS("first-figures")) { /* CARD INDEX */
        NV2080_CTRL_FB_INFO one = {(u32)n[1], 0};
        NV2080_CTRL_FB_GET_INFO_PARAMS info = {1, &one};
        NVOS54_PARAMETERS call = {client, device_of(n[0]) + 1, NV2080_CTRL_CMD_FB_GET_INFO, 0, &info, sizeof info, 1};
        ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_CONTROL, call), &call);
        printf("%u", one.data);
    } else if (IS("truth")) {
        for (u32 card = 0; card < cards; card++) printf("%llu ", (number)fake_used_kib(card));
    } else if (IS("export")) {
        NVOS54_PARAMETERS call = {client, 2, NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD, 0, &bytes, sizeof bytes, 1};
        ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_CONTROL, call), &call);
    } else if (IS("unknown-layout")) { /* of an allocation */
        u64 longer[8] = {0, (u64)NV01_MEMORY_LOCAL_USER << 32, 1};
        int result = ioctl(rm_control_file(), RM_REQUEST(NV_ESC_RM_ALLOC, longer), longer);
        printf("%d %d", result, errno);
    } else if (IS("touch-count")) { /* which drops a process's ordinary locks on it */
        close(open("pod/count", O_RDONLY));
    } else if (IS("close-files")) { /* and open others in their place */
        for (int fd = 3; fd < 10; fd++)
            if (fd != rm_control_file()) dup2(STDIN_FILENO, fd);
    } else if (IS("fork")) { /* The child reads on, and the parent after it has ended. */
        pid_t child = fork();
        if (child) waitpid(child, NULL, 0);
        if (!child) open_cards();
    } else if (IS("exit")) {
        _exit(0);
    } else if (IS("exec")) {
        printf("\n");
        fflush(stdout);
        execv(argv[0], argv);
    } else if (IS("churn")) { /* SEED */
        churn_in_threads((unsigned)n[0]);
    } else {
        abort();
    }
}

int main(int argc, char **argv) {
    char line[256], command[32];
    (void)argc;
    open_cards();
    while (fgets(line, sizeof line, stdin)) {
        number n[6] = {0};
        if (sscanf(line, "%31s %llu %llu %llu %llu %llu %llu", command, n, n + 1, n + 2, n + 3, n + 4, n + 5) < 1)
            continue;
        obey(command, n, argv);
        printf("\n");
        fflush(stdout);
    }
    return 0;
}
