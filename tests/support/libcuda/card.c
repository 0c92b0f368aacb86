/* What the card says about itself. */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

static u32 id_of_card(u32 card) { return (card + 1) << 8; }
static u32 card_of_id(u32 id) { return (id >> 8) - 1; }

enum command {
    SYSTEM_GET_BUILD_VERSION = 0x101,
    GPU_GET_ATTACHED_IDS = 0x201,
    GPU_GET_ID_INFO = 0x202,
    GPU_GET_ID_INFO_V2 = 0x205,
    GPU_GET_PROBED_IDS = 0x214,
    GPU_GET_PCI_INFO = 0x21b,
    GPU_GET_ACTIVE_DEVICE_IDS = 0x288,
    CLIENT_GET_ADDR_SPACE_TYPE = 0xd01,
    GPU_GET_NUM_SUBDEVICES = 0x800280,
    GPU_GET_CLASSLIST_V2 = 0x800292,
    FIFO_GET_CHANNELLIST = 0x80170d,
    GPU_GET_NAME_STRING = 0x20800110,
    GPU_GET_SHORT_NAME_STRING = 0x20800111,
    GPU_QUERY_ECC_STATUS = 0x2080012f,
    GPU_GET_GID_INFO = 0x2080014a,
    GPU_GET_ENGINES_V2 = 0x20800170,
    GET_GPU_FABRIC_PROBE_INFO = 0x208001a3,
    GR_GET_INFO = 0x20801201,
    GR_GET_CTX_BUFFER_SIZE = 0x20801218,
    GR_GET_GLOBAL_SM_ORDER = 0x2080121b,
    GR_GET_GPC_MASK = 0x2080122a,
    GR_GET_TPC_MASK = 0x2080122b,
    FB_GET_INFO = 0x20801301,
    FB_GET_INFO_V2 = 0x20801303,
    MC_GET_ARCH_INFO = 0x20801701,
    BUS_GET_PCI_INFO = 0x20801801,
    BUS_GET_PCI_BAR_INFO = 0x20801803,
    BUS_GET_INFO_V2 = 0x20801823,
    CE_GET_ALL_CAPS = 0x20802a0a,
    NVLINK_GET_NVLINK_STATUS = 0x20803002,
    /* cuBLAS needs these. NVIDIA's headers lack them, so the names are guesses. */
    GET_CLOCK_DOMAINS = 0x20809001,
    GET_PUBLIC_CLOCK_DOMAINS = 0x20809009,
    GET_CLOCK_INFO = 0x20809064,
};
#define GET_CLASS_ENGINEID 0x906f0101u

enum { VENDOR = 0x10de, PRODUCT = 0x2330, SUBSYSTEM = 0x16c1, REVISION = 0xa1, HOPPER = 0x180 };
enum { REGISTERS_MIB = 16, APERTURE_MIB = 128 * 1024 };
/* Two clusters (GPCs) of two pairs (TPCs) of multiprocessors (SMs). */
enum { GPCS = 2, TPCS_PER_GPC = 2, SMS_PER_TPC = 2, TPCS = GPCS * TPCS_PER_GPC, SMS = TPCS * SMS_PER_TPC };

/* These two are by the index that is asked for. */
static const u32 memory_facts[] = {
    [0x07] = CARD_KIB, /* RAM */
    [0x08] = CARD_KIB, /* total RAM */
    [0x09] = HEAP_KIB, /* heap */
    [0x0a] = HEAP_KIB, /* its part that can be mapped */
    [0x12] = HEAP_KIB, /* its largest free region */
    [0x20] = CARD_KIB, /* usable RAM */
    [0x0b] = 5120,     /* bus width */
    [0x0d] = 20,       /* RAM type */
    [0x19] = 10,       /* partitions */
    [0x1a] = 0x7bf,    /* their mask */
    [0x1b] = 50 * MIB, /* L2 cache */
    [0x22] = 20,       /* its parts */
    [0x23] = 80,       /* its slices */
    [0x3b] = NONE,     /* NUMA node */
};
static const u32 compute_facts[] = {
    [0x07] = GPCS,        /* shader pipes */
    [0x08] = SMS,         /* stack scaling factor */
    [0x09] = TPCS,        /* shader subpipes */
    [0x0a] = 4,           /* register banks */
    [0x0b] = 512,         /* registers in a bank */
    [0x0c] = 0x900,       /* SM version 9.0 */
    [0x0d] = 64,          /* warps in an SM */
    [0x0e] = 32,          /* threads in a warp */
    [0x11] = 32,          /* granularity of video memory */
    [0x12] = 32,          /* of host memory */
    [0x13] = 4,           /* SPs in an SM */
    [0x14] = 8,           /* most GPCs */
    [0x15] = 12,          /* most partitions */
    [0x17] = 9,           /* most TPCs in a GPC */
    [0x1c] = 3,           /* PESs in a GPC */
    [0x1d] = 1024,        /* cores */
    [0x1e] = 3,           /* TPCs in a PES */
    [0x20] = SMS_PER_TPC, /* SMs in a TPC */
    [0x2a] = 9,           /* the family's most TPCs in a GPC */
    [0x2c] = 64,          /* subcontexts */
    [0x2d] = 2,           /* legacy ones */
    [0x2e] = 64,          /* for each engine */
    [0x3a] = 3,           /* CPCs in a GPC */
};

struct question {
    u32 index, answer;
};
struct questions_inline {
    u32 count;
    struct question list[];
};
struct questions_apart {
    u32 count;
    struct question *list;
};

static void look_up(struct question *list, u32 count, const u32 *facts, size_t known) {
    for (u32 i = 0; i < count; i++) list[i].answer = list[i].index < known ? facts[list[i].index] : 0;
}

static void tell_memory(struct question *list, u32 count, u32 card) {
    enum { FREE_HEAP = 0x16 };
    look_up(list, count, memory_facts, COUNT(memory_facts));
    for (u32 i = 0; i < count; i++)
        if (list[i].index == FREE_HEAP) list[i].answer = HEAP_KIB - (u32)fake_used_kib(card);
}

/* libcuda starts only on the driver of its own version, with which its file's name ends. */
static int read_version(struct dl_phdr_info *library, size_t size, void *version) {
    (void)size;
    if (!strstr(library->dlpi_name, "/libcuda.so")) return 0;
    char *resolved = realpath(library->dlpi_name, NULL); /* which fails for a path through /proc/1/root */
    sscanf(strrchr(resolved ? resolved : library->dlpi_name, '/'), "/libcuda.so.%31s", (char *)version);
    free(resolved);
    return 0;
}

static void tell_version(void *parameters) {
    struct {
        u32 size_of_strings;
        char *version, *branch, *title;
        u32 changelist, official_changelist;
    } *build = parameters;
    char version[32] = "";
    dl_iterate_phdr(read_version, version);
    build->changelist = build->official_changelist = 37000000;
    if (!build->version) {
        build->size_of_strings = 64;
        return;
    }
    strcpy(build->version, version);
    sprintf(build->branch, "rel/gpu_drv/r%.3s/r%.3s_00-100", version, version);
    strcpy(build->title, "Official");
}

static void tell_uuid(void *parameters, u32 card) {
    enum { BINARY = 2, UUID_BYTES = 16 };
    struct {
        u32 index, flags, length;
        char data[256];
    } *id = parameters;
    const char *text = uuid_of(card);
    if (!(id->flags & BINARY)) {
        id->length = (u32)snprintf(id->data, sizeof id->data, "%.*s", (int)strcspn(text, ","), text) + 1;
        return;
    }
    text += strlen("GPU");
    for (id->length = 0; id->length < UUID_BYTES; text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", (u8 *)&id->data[id->length++]);
    }
}

static void tell_sm_order(void *parameters) {
    struct {
        struct sm {
            u16 gpc, tpc_in_gpc, sm_in_tpc, tpc, virtual_gpc, migratable_tpc, unused[2], virtual_tpc;
        } list[512];
        u16 sms, tpcs;
    } *order = parameters;
    for (u16 sm = 0; sm < SMS; sm++) {
        u16 tpc = sm / SMS_PER_TPC, gpc = tpc % GPCS, tpc_in_gpc = tpc / GPCS;
        order->list[sm] = (struct sm){gpc, tpc_in_gpc, sm % SMS_PER_TPC, tpc, gpc, 0, {0}, tpc_in_gpc};
    }
    order->sms = SMS;
    order->tpcs = TPCS;
}

static void tell_apertures(void *parameters) {
    struct {
        u32 count;
        struct aperture {
            u32 flags, mib;
            u64 bytes, offset;
        } list[3];
    } *apertures = parameters;
    apertures->count = COUNT(apertures->list);
    apertures->list[0] = (struct aperture){.mib = REGISTERS_MIB, .bytes = REGISTERS_MIB * MIB};
    apertures->list[1] = (struct aperture){.mib = APERTURE_MIB, .bytes = APERTURE_MIB * MIB};
}

static void tell_copy_engines(void *parameters) {
    struct {
        u8 capabilities[64][2];
        u64 present;
    } *engines = parameters;
    static const u8 capabilities[] = {0x23, 0x23, 0x64, 0x68}; /* two shared with compute, one to read, one to write */
    for (size_t i = 0; i < COUNT(capabilities); i++) engines->capabilities[i][0] = capabilities[i];
    engines->present = (1 << COUNT(capabilities)) - 1;
}

static void number_channels(void *parameters) {
    static u32 numbered;
    struct {
        u32 count, *handles, *numbers;
    } *list = parameters;
    for (u32 i = 0; i < list->count; i++) list->numbers[i] = ++numbered;
}

static void tell_list(u32 *words, const u32 *list, size_t count) {
    words[0] = (u32)count;
    memcpy(words + 1, list, count * sizeof *list);
}

static u32 class_of(u32 client, u32 handle) {
    struct object *object = find_object(client, handle);
    return object ? object->class : NONE;
}

/* Where the parameters are a few plain words, a comment names those that are set. */
u32 control(const struct control_call *call) {
    static const u32 classes[] = {
        SUBDEVICE,
        BINAPI,
        MEMORY_SYSTEM,
        MEMORY_LOCAL_USER,
        MEMORY_VIRTUAL,
        VASPACE,
        CHANNEL_GROUP,
        CONTEXT_SHARE,
        HOPPER_CHANNEL,
        AMPERE_CHANNEL,
        HOPPER_COMPUTE,
        HOPPER_DMA_COPY,
        HOPPER_USERMODE,
        TURING_USERMODE,
        VOLTA_USERMODE,
        DEBUGGER,
        P2P,
        THIRD_PARTY_P2P,
        HOPPER_3D,
        MEMORY_SYSTEM_OS_DESCRIPTOR,
        SUBDEVICE_MASTER,
        USER_SHARED_DATA,
        EVENT_OS_EVENT,
    };
    static const u32 engines[] = {1, 9, 10, 11, 12}; /* compute, and four for copies */
    struct object *object = find_object(call->client, call->object);
    if (call->command >> 16 == SUBDEVICE && !object) return NV_ERR_INVALID_OBJECT_HANDLE;
    u32 card = object ? object->card : 0, *words = call->parameters;
    struct questions_inline *here = call->parameters;
    struct questions_apart *apart = call->parameters;
    switch (call->command) {
    case SYSTEM_GET_BUILD_VERSION: tell_version(words); break;
    case GPU_GET_PROBED_IDS:
    case GPU_GET_ATTACHED_IDS:
        memset(words, 0xff, call->size);
        for (u32 i = 0; i < card_count(); i++) words[i] = id_of_card(i);
        break;
    case GPU_GET_ACTIVE_DEVICE_IDS: /* a count, then for each its id and two of MIG's */
        words[0] = card_count();
        for (u32 i = 0; i < card_count(); i++) memcpy(words + 1 + 3 * i, (u32[]){id_of_card(i), NONE, NONE}, 12);
        break;
    case GPU_GET_ID_INFO: /* device instance, GPU instance, board, NUMA node */
        words[2] = words[8] = card_of_id(words[0]);
        words[7] = words[0];
        words[9] = NONE;
        break;
    case GPU_GET_ID_INFO_V2: /* the same */
        words[2] = words[6] = card_of_id(words[0]);
        words[5] = words[0];
        words[7] = NONE;
        break;
    case GPU_GET_PCI_INFO: /* domain, bus */
        words[1] = 0;
        words[2] = card_of_id(words[0]) + 1;
        break;
    case CLIENT_GET_ADDR_SPACE_TYPE: {
        enum { SYSTEM = 1, VIDEO, REGISTERS };
        u32 class = class_of(call->client, words[0]);
        words[2] = class == MEMORY_LOCAL_USER ? VIDEO : class == MEMORY_SYSTEM ? SYSTEM : REGISTERS;
        break;
    }
    case GET_CLASS_ENGINEID: /* class twice, engine */
        words[1] = words[2] = class_of(call->client, words[0]);
        words[3] = 1;
        break;
    case MC_GET_ARCH_INFO: memcpy(words, (u32[]){HOPPER, 0, REVISION}, 12); break;
    case BUS_GET_PCI_INFO:
        memcpy(words, (u32[]){PRODUCT << 16 | VENDOR, SUBSYSTEM << 16 | VENDOR, REVISION, PRODUCT}, 16);
        break;
    case BUS_GET_INFO_V2: {
        enum { TYPE = 0, BUS_NUMBER = 0xf, PCI_EXPRESS = 3 };
        const u32 facts[] = {[TYPE] = PCI_EXPRESS, [BUS_NUMBER] = card + 1};
        look_up(here->list, here->count, facts, COUNT(facts));
        break;
    }
    case FB_GET_INFO: tell_memory(apart->list, apart->count, card); break;
    case FB_GET_INFO_V2: tell_memory(here->list, here->count, card); break;
    case GR_GET_INFO: look_up(apart->list, apart->count, compute_facts, COUNT(compute_facts)); break;
    case GR_GET_GPC_MASK: words[4] = (1 << GPCS) - 1; break;
    case GR_GET_TPC_MASK: words[5] = (1 << TPCS_PER_GPC) - 1; break;
    case GR_GET_CTX_BUFFER_SIZE: words[2] = MIB; break;
    case GR_GET_GLOBAL_SM_ORDER: tell_sm_order(words); break;
    case GPU_GET_NUM_SUBDEVICES: words[0] = 1; break;
    case GPU_GET_CLASSLIST_V2: tell_list(words, classes, COUNT(classes)); break;
    case GPU_GET_ENGINES_V2: tell_list(words, engines, COUNT(engines)); break;
    case GPU_GET_GID_INFO: tell_uuid(words, card); break;
    case GPU_GET_NAME_STRING: strcpy((char *)(words + 1), "Fake H100"); break;
    case GPU_GET_SHORT_NAME_STRING: strcpy((char *)words, "GH100-A"); break;
    case BUS_GET_PCI_BAR_INFO: tell_apertures(words); break;
    case CE_GET_ALL_CAPS: tell_copy_engines(words); break;
    case FIFO_GET_CHANNELLIST: number_channels(words); break;
    case GET_CLOCK_DOMAINS:
    case GET_PUBLIC_CLOCK_DOMAINS: words[0] = words[1] = 0x11; break; /* compute and memory */
    case GET_CLOCK_INFO: words[3] = 1; break;
    case GET_GPU_FABRIC_PROBE_INFO:
    case GPU_QUERY_ECC_STATUS:
    case NVLINK_GET_NVLINK_STATUS: return NV_ERR_NOT_SUPPORTED;
    }
    return NV_OK;
}

void tell_cards(void *argument) {
    struct card {
        u32 valid, domain;
        u8 bus, slot, function;
        u16 vendor, product;
        u32 id, interrupt;
        u64 registers, registers_size, memory, memory_size;
        u32 minor;
        char name[10];
    } *cards = argument;
    for (u32 i = 0; i < card_count(); i++)
        cards[i] = (struct card){.valid = true,
                                 .bus = (u8)(i + 1),
                                 .vendor = VENDOR,
                                 .product = PRODUCT,
                                 .id = id_of_card(i),
                                 .registers_size = REGISTERS_MIB * MIB,
                                 .memory_size = APERTURE_MIB * MIB,
                                 .minor = i};
}
