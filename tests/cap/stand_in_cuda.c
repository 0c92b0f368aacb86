/* A stand-in for libcuda.so.1: an allocator on the stand-in driver, and the calls that park another process.
 *
 * It plays what a real driver was seen to do. A CUDA call waits in pthread_rwlock_wrlock while its process is locked,
 * as does one of the library's own threads. A checkpoint first allocates 4 MiB, and moves the memory to the process's
 * own RAM. A restore allocates under new handles, and if it finds no room it fails for good. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "stand_in.h"

/* The process that does the parking has no driver. */
#pragma weak rm_create
#pragma weak rm_free
#pragma weak rm_open_card

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, OPERATING_SYSTEM = 304, ILLEGAL_STATE = 401, NOT_SUPPORTED = 801 };
enum { REQUESTS = 200, REPLIES = 201, MOST_BLOCKS = 64, DEVICE = 1 };

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct {
    u64 bytes;
    u32 handle;
    char *copy;
} blocks[MOST_BLOCKS];
static u32 block_count, client, next_handle = 100;
static int state;

static u32 allocate(u64 bytes) {
    NV_MEMORY_ALLOCATION_PARAMS memory = {.size = bytes};
    u32 handle = next_handle++;
    return rm_create(client, DEVICE, &handle, NV01_MEMORY_LOCAL_USER, &memory) == NV_OK ? handle : 0;
}

static void *wait_like_the_event_handler(void *unused) {
    prctl(PR_SET_NAME, "cuda-EvtHandlr");
    pthread_rwlock_wrlock(&lock);
    pthread_rwlock_unlock(&lock);
    return unused;
}

static int checkpoint(void) {
    const char *fault = getenv("STAND_IN_CHECKPOINT");
    if (fault && strcmp(fault, "refuses") == 0) return NOT_SUPPORTED;
    if (fault && strcmp(fault, "slow") == 0) sleep(2);
    u32 scratch = allocate(4 << 20);
    if (!scratch) return OUT_OF_MEMORY;
    for (u32 i = 0; i < block_count; i++) {
        if (!(blocks[i].copy = malloc(blocks[i].bytes))) abort();
        memset(blocks[i].copy, 1, blocks[i].bytes);
        rm_free(client, blocks[i].handle);
    }
    rm_free(client, scratch);
    state = CHECKPOINTED;
    return 0;
}

static int restore(void) {
    state = FAILED;
    for (u32 i = 0; i < block_count; i++) {
        if (!(blocks[i].handle = allocate(blocks[i].bytes))) return OUT_OF_MEMORY;
        free(blocks[i].copy);
    }
    state = LOCKED;
    return 0;
}

static int obey(char request) {
    pthread_t handler;
    if (request == 's') return 0;
    if (state == FAILED) return OPERATING_SYSTEM;
    if (state != (request == 'l' ? RUNNING : request == 'r' ? CHECKPOINTED : LOCKED)) return ILLEGAL_STATE;
    if (request == 'c') return checkpoint();
    if (request == 'r') return restore();
    state = request == 'l' ? LOCKED : RUNNING;
    if (request == 'u') return pthread_rwlock_unlock(&lock);
    pthread_rwlock_wrlock(&lock);
    pthread_create(&handler, NULL, wait_like_the_event_handler, NULL);
    return pthread_detach(handler);
}

struct message {
    pid_t asker;
    int request, code, state;
};

static void *serve(void *unused) {
    prctl(PR_SET_NAME, "cuda00001400006");
    for (struct message each; read(REQUESTS, &each, sizeof each) == sizeof each;) {
        each.code = obey((char)each.request);
        each.state = state;
        if (write(REPLIES, &each, sizeof each) < 0) break;
    }
    return unused;
}

static void start_context(void) {
    int requests[2], replies[2];
    pthread_t server;
    if (rm_open_card(0, &client, DEVICE, DEVICE + 1) != NV_OK || pipe(requests) || pipe(replies)) abort();
    dup2(requests[0], REQUESTS);
    dup2(replies[1], REPLIES);
    pthread_create(&server, NULL, serve, NULL);
}

int cuMemAlloc(u64 bytes) {
    pthread_rwlock_wrlock(&lock);
    if (!client) start_context();
    u32 handle = block_count < MOST_BLOCKS ? allocate(bytes) : 0;
    if (handle) {
        blocks[block_count].bytes = bytes;
        blocks[block_count++].handle = handle;
    }
    pthread_rwlock_unlock(&lock);
    return handle ? 0 : OUT_OF_MEMORY;
}

int cuCtxSynchronize(void) {
    pthread_rwlock_wrlock(&lock);
    pthread_rwlock_unlock(&lock);
    return 0;
}

static int open_pipe(int pid, int number, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, number);
    return open(path, flags);
}

/* The reply to one who was killed while waiting for it is passed over. */
static int ask(int pid, char request, int *its_state) {
    int requests = open_pipe(pid, REQUESTS, O_WRONLY), replies = open_pipe(pid, REPLIES, O_RDONLY);
    struct message sent = {getpid(), request, NOT_INITIALIZED, 0}, reply = {0};
    if (write(requests, &sent, sizeof sent) == sizeof sent)
        while (reply.asker != sent.asker && read(replies, &reply, sizeof reply) == sizeof reply) continue;
    close(requests);
    close(replies);
    if (its_state) *its_state = reply.state;
    return reply.asker == sent.asker ? reply.code : NOT_INITIALIZED;
}

int cuInit(void) { return 0; }

int cuDriverGetVersion(int *version) {
    *version = getenv("STAND_IN_CUDA_VERSION") ? atoi(getenv("STAND_IN_CUDA_VERSION")) : 13000;
    return 0;
}

int cuCheckpointProcessGetState(int pid, int *its_state) { return ask(pid, 's', its_state); }
int cuCheckpointProcessLock(int pid) { return ask(pid, 'l', NULL); }
int cuCheckpointProcessCheckpoint(int pid) { return ask(pid, 'c', NULL); }
int cuCheckpointProcessRestore(int pid) { return ask(pid, 'r', NULL); }
int cuCheckpointProcessUnlock(int pid) { return ask(pid, 'u', NULL); }
