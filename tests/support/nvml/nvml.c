/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load.
 *
 * Every call reads the file `state` beside the library, which __init__.py writes. Its lines:
 *   driver ERROR HANG OLD BOOKS       with BOOKS, it also lists the processes that use the fake kernel driver
 *   card UUID TOTAL RESERVED OTHER ERROR HANG MIG UNIFIED SAMPLES RECOVERY MODEL
 *   process UUID PID MIB UTILISATION KIND
 *   xid UUID CODE
 *   hidden UUID                       the container may not read its memory
 *   place UUID NVLINK SWITCH NUMA     cards with the same number share that; -1 is none
 *   instance UUID PARENT GI CI        makes an earlier card a MIG instance; those come after all GPUs
 * Sizes are MiB, and a process's size is -1 where the driver cannot tell.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "../libcuda/books.h"

enum {
    OK,
    UNINITIALIZED,
    INVALID_ARGUMENT,
    NOT_SUPPORTED,
    NO_PERMISSION,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT,
    FUNCTION_NOT_FOUND = 13,
    VERSION_MISMATCH = 25
};
enum { MAX_CARDS = 24, MAX_PROCESSES = 128, MAX_XIDS = 64 };
enum { XID_EVENT = 8, MEMORY_V2 = 0x02000028, RECOVERY_ACTION_FIELD = 230 };
enum { P2P_NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
enum { TOPOLOGY_SINGLE = 10, TOPOLOGY_NODE = 40, TOPOLOGY_SYSTEM = 50 };
#define MIB (1024ULL * 1024)
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        int error_ = (call);                                                                                           \
        if (error_) return error_;                                                                                     \
    } while (0)

typedef unsigned long long u64;
typedef uintptr_t Handle; /* the card's index, plus one */

typedef struct {
    unsigned pid, utilisation;
    long long mib;
    char kind;
} Process;
typedef struct {
    char uuid[96], model[96];
    u64 total, reserved, other;
    int error, hang, mig, hidden, unified, samples, recovery, process_count, xid_count, xids[MAX_XIDS];
    int nvlink, pcie_switch, numa;
    unsigned parent, gpu_instance, compute_instance; /* the parent's handle */
    Process processes[MAX_PROCESSES];
} Card;
typedef struct {
    int error, hang, old, books;
    unsigned count, instances;
    Card cards[MAX_CARDS];
} State;

typedef struct {
    u64 total, free, used;
} Memory;
typedef struct {
    unsigned version;
    u64 total, reserved, free, used;
} MemoryV2;
typedef struct {
    unsigned pid;
    u64 used;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;
typedef struct {
    unsigned pid;
    u64 time;
    unsigned sm, memory, encoder, decoder;
} Sample;
typedef struct {
    unsigned id, scope;
    long long time, latency;
    unsigned type, error;
    u64 value;
} Field;
typedef struct {
    Handle device;
    u64 type, data;
    unsigned gpu_instance, compute_instance;
} Event;
typedef struct {
    int registered[MAX_CARDS], delivered[MAX_CARDS];
} EventSet;

static _Atomic int users;
static __thread State state;

static Card *card_named(const char *uuid) {
    for (unsigned i = 0; i < state.count; i++)
        if (!strcmp(state.cards[i].uuid, uuid)) return &state.cards[i];
    return NULL;
}

static void parse(const char *line) {
    char uuid[96];
    Card *c = &state.cards[state.count];
    Process p;
    char parent[96];
    int xid, n[3];
    if (sscanf(line, "driver %d %d %d %d", &state.error, &state.hang, &state.old, &state.books) == 4) return;
    if (state.count < MAX_CARDS &&
        sscanf(line, "card %95s %llu %llu %llu %d %d %d %d %d %d %95[^\n]", c->uuid, &c->total, &c->reserved, &c->other,
               &c->error, &c->hang, &c->mig, &c->unified, &c->samples, &c->recovery, c->model) == 11) {
        state.count++;
    } else if (sscanf(line, "process %95s %u %lld %u %c", uuid, &p.pid, &p.mib, &p.utilisation, &p.kind) == 5) {
        if ((c = card_named(uuid)) && c->process_count < MAX_PROCESSES) c->processes[c->process_count++] = p;
    } else if (sscanf(line, "place %95s %d %d %d", uuid, &n[0], &n[1], &n[2]) == 4) {
        if ((c = card_named(uuid))) c->nvlink = n[0], c->pcie_switch = n[1], c->numa = n[2];
    } else if (sscanf(line, "instance %95s %95s %d %d", uuid, parent, &n[0], &n[1]) == 4) {
        if (!(c = card_named(uuid))) return;
        c->parent = card_named(parent) - state.cards + 1, c->gpu_instance = n[0], c->compute_instance = n[1];
        state.instances++;
    } else if (sscanf(line, "hidden %95s", uuid) == 1) {
        if ((c = card_named(uuid))) c->hidden = 1;
    } else if (sscanf(line, "xid %95s %d", uuid, &xid) == 2) {
        if ((c = card_named(uuid)) && c->xid_count < MAX_XIDS) c->xids[c->xid_count++] = xid;
    }
}

static int read_state(void) {
    char path[4096], line[512];
    Dl_info library;
    dladdr((void *)read_state, &library);
    snprintf(path, sizeof path, "%.*s/state", (int)(strrchr(library.dli_fname, '/') - library.dli_fname),
             library.dli_fname);
    FILE *file = fopen(path, "r");
    if (!file) return DRIVER_NOT_LOADED;
    memset(&state, 0, sizeof state);
    while (fgets(line, sizeof line, file)) parse(line);
    fclose(file);
    return OK;
}

/* A hang lasts until the state file lifts it. */
static int ask_driver(void) {
    for (;; usleep(50000)) {
        TRY(read_state());
        if (!state.hang) return state.error;
    }
}

static int ask_card(Handle handle, Card **card) {
    if (!users) return UNINITIALIZED;
    for (;; usleep(50000)) {
        TRY(ask_driver());
        if (handle < 1 || handle > state.count) return INVALID_ARGUMENT;
        *card = &state.cards[handle - 1];
        if (!(*card)->hang) return (*card)->error;
    }
}

#define CARD(handle)                                                                                                   \
    Card *card;                                                                                                        \
    TRY(ask_card(handle, &card))

int nvmlInitWithFlags(unsigned flags) {
    TRY(ask_driver());
    users++;
    return OK;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return OK;
}
const char *nvmlErrorString(int error) { return "Stand-in error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    if (!users) return UNINITIALIZED;
    TRY(ask_driver());
    *count = state.count - state.instances;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    CARD(index + 1);
    *handle = index + 1;
    return OK;
}
/* These two are for PyTorch. The fake driver has card 0 on bus 1. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Handle *handle) {
    return nvmlDeviceGetHandleByIndex_v2(strtoul(strchr(id, ':') + 1, NULL, 16) - 1, handle);
}
int nvmlDeviceGetGpuFabricInfoV(Handle handle, void *info) { return OK; }
/* PyTorch looks these up together with those that it calls. */
int nvmlDeviceGetNvLinkRemoteDeviceType(Handle handle, unsigned link, void *type) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned link, void *pci) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned *count, void *out) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return NOT_SUPPORTED; }
int nvmlDeviceGetUUID(Handle h, char *out, unsigned size) {
    CARD(h);
    snprintf(out, size, "%s", card->uuid);
    return OK;
}
int nvmlDeviceGetName(Handle h, char *out, unsigned size) {
    CARD(h);
    snprintf(out, size, "%s", card->model);
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    snprintf(out, size, "580.0.stand-in");
    return OK;
}
int nvmlDeviceGetMinorNumber(Handle handle, unsigned *minor) {
    CARD(handle);
    *minor = handle - 1;
    return OK;
}

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    CARD(handle);
    if (card->mig < 0) return NOT_SUPPORTED;
    *current = *pending = card->mig;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) {
    CARD(handle);
    *count = card->mig < 0 ? 0 : 7;
    return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned index, Handle *instance) {
    CARD(handle);
    for (unsigned i = 0; i < state.count; i++) {
        *instance = i + 1;
        if (state.cards[i].parent == handle && index-- == 0) return OK;
    }
    return NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Handle handle, unsigned *id) {
    CARD(handle);
    *id = card->gpu_instance;
    return card->parent ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeInstanceId(Handle handle, unsigned *id) {
    CARD(handle);
    *id = card->compute_instance;
    return card->parent ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetP2PStatus(Handle one, Handle other, int capability, int *status) {
    CARD(other);
    TRY(ask_card(one, &card));
    if (capability != P2P_NVLINK) return INVALID_ARGUMENT;
    *status = card->nvlink >= 0 && card->nvlink == state.cards[other - 1].nvlink ? P2P_OK : P2P_NOT_SUPPORTED;
    return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(Handle one, Handle other, int *level) {
    CARD(other);
    TRY(ask_card(one, &card));
    const Card *peer = &state.cards[other - 1];
    *level = TOPOLOGY_SYSTEM;
    if (card->numa >= 0 && card->numa == peer->numa) *level = TOPOLOGY_NODE;
    if (card->pcie_switch >= 0 && card->pcie_switch == peer->pcie_switch) *level = TOPOLOGY_SINGLE;
    return OK;
}

/* Call it once after CARD, which has read the card's processes afresh. */
static void add_fake_drivers_processes(Card *card) {
    FILE *locks = state.books ? fopen("/proc/locks", "r") : NULL;
    if (!locks) return;
    char line[256];
    long long start, end;
    for (unsigned pid; fgets(line, sizeof line, locks) && card->process_count < MAX_PROCESSES;) {
        if (sscanf(line, "%*s POSIX %*s %*s %u %*s %lld %lld", &pid, &start, &end) != 3) continue;
        if (start == books_of(card->uuid))
            card->processes[card->process_count++] = (Process){pid, 0, (end - start + 1024) / 1024, 'c'};
    }
    fclose(locks);
}

static u64 free_mib(const Card *card) {
    u64 taken = card->reserved + card->other;
    for (int i = 0; i < card->process_count; i++)
        if (card->processes[i].mib > 0) taken += card->processes[i].mib;
    return taken < card->total ? card->total - taken : 0;
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    CARD(handle);
    if (card->unified) return NOT_SUPPORTED;
    if (card->hidden) return NO_PERMISSION;
    add_fake_drivers_processes(card);
    *memory = (Memory){card->total * MIB, free_mib(card) * MIB, (card->total - free_mib(card)) * MIB};
    /* The real one asks the kernel driver, and so meets the cap. In a pod that has the fake driver, so does this.
     */
    u64 (*ask_kernel)(const char *) = dlsym(RTLD_DEFAULT, "rm_total_kib");
    if (ask_kernel) memory->total = ask_kernel(card->uuid) * 1024;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    CARD(handle);
    if (state.old) return FUNCTION_NOT_FOUND;
    if (memory->version != MEMORY_V2) return VERSION_MISMATCH;
    if (card->unified) return NOT_SUPPORTED;
    if (card->hidden) return NO_PERMISSION;
    add_fake_drivers_processes(card);
    *memory = (MemoryV2){MEMORY_V2, card->total * MIB, card->reserved * MIB, free_mib(card) * MIB,
                         (card->total - card->reserved - free_mib(card)) * MIB};
    return OK;
}

static int list_processes(Handle handle, char kind, unsigned *count, ProcessInfo *out) {
    CARD(handle);
    if (kind == 'c') add_fake_drivers_processes(card);
    unsigned room = *count;
    *count = 0;
    for (Process *p = card->processes; p < card->processes + card->process_count; p++) {
        if (p->kind != kind) continue;
        if (*count < room) out[*count] = (ProcessInfo){p->pid, p->mib < 0 ? ~0ULL : p->mib * MIB, ~0U, ~0U};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned *n, ProcessInfo *out) {
    return list_processes(h, 'c', n, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle h, unsigned *n, ProcessInfo *out) {
    return list_processes(h, 'g', n, out);
}
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Handle h, unsigned *n, ProcessInfo *out) {
    return list_processes(h, 'm', n, out);
}

int nvmlDeviceGetProcessUtilization(Handle handle, Sample *out, unsigned *count, u64 since) {
    CARD(handle);
    if (!card->samples) return NOT_SUPPORTED;
    if (!out) {
        *count = MAX_PROCESSES;
        return INSUFFICIENT_SIZE;
    }
    struct timeval now;
    gettimeofday(&now, NULL);
    u64 micros = now.tv_sec * 1000000ULL + now.tv_usec;
    *count = 0;
    for (Process *p = card->processes; p < card->processes + card->process_count; p++)
        if (p->utilisation && p->kind != 'm' && micros >= since)
            out[(*count)++] = (Sample){p->pid, micros, p->utilisation};
    return *count ? OK : NOT_FOUND;
}

int nvmlDeviceGetFieldValues(Handle handle, int count, Field *fields) {
    CARD(handle);
    for (Field *field = fields; field < fields + count; field++) {
        field->error = field->id == RECOVERY_ACTION_FIELD && !state.old ? OK : NOT_SUPPORTED;
        field->type = 1; /* unsigned int */
        field->value = card->recovery;
    }
    return OK;
}

int nvmlEventSetCreate(EventSet **set) {
    *set = calloc(1, sizeof **set);
    return OK;
}
int nvmlEventSetFree(EventSet *set) {
    free(set);
    return OK;
}
int nvmlDeviceGetSupportedEventTypes(Handle handle, u64 *types) {
    CARD(handle);
    *types = card->unified ? 0 : XID_EVENT;
    return OK;
}

/* As with the real driver, what happened before the registration is never delivered. */
int nvmlDeviceRegisterEvents(Handle handle, u64 types, EventSet *set) {
    CARD(handle);
    if (card->unified || types != XID_EVENT) return NOT_SUPPORTED;
    set->registered[handle - 1] = 1;
    set->delivered[handle - 1] = card->xid_count;
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
    TRY(ask_driver());
    for (unsigned i = 0; i < state.count; i++) {
        if (!set->registered[i] || set->delivered[i] >= state.cards[i].xid_count) continue;
        *event = (Event){i + 1, XID_EVENT, state.cards[i].xids[set->delivered[i]++], ~0U, ~0U};
        return OK;
    }
    usleep(timeout_ms * 1000);
    return TIMEOUT;
}
