/* The card: a thread that works through each channel's commands. It copies, and it releases semaphores. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "fake.h"

/* ---- Its address space. An address that is not mapped there is the process's own, and a bad one is skipped. ---- */

static struct mapping {
    u64 address, length, offset;
    struct memory *memory;
} *mappings;
static size_t mapping_count;

void map_on_gpu(u64 address, u64 length, struct memory *memory, u64 offset) {
    if (!(mappings = realloc(mappings, ++mapping_count * sizeof *mappings))) abort();
    mappings[mapping_count - 1] = (struct mapping){address, length, offset, memory};
    content_of(memory);
}

void unmap_on_gpu(u64 address, const struct memory *memory) {
    for (size_t i = mapping_count; i-- > 0;)
        if (memory ? mappings[i].memory == memory : mappings[i].address == address)
            mappings[i] = mappings[--mapping_count];
}

/* Shortens `length` to the part that lies in one piece. */
static void *locate(u64 address, u64 *length) {
    for (struct mapping *mapping = mappings + mapping_count; mapping-- > mappings;) {
        u64 within = address - mapping->address;
        if (within >= mapping->length) continue;
        if (*length > mapping->length - within) *length = mapping->length - within;
        return mapping->memory->content + mapping->offset + within;
    }
    return (void *)address;
}

static bool move(void *to, void *from, u64 length) {
    struct iovec local = {to, length}, remote = {from, length};
    return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == (ssize_t)length;
}

static bool gpu_read(u64 address, void *to, u64 length) {
    void *from = locate(address, &length);
    return move(to, from, length);
}

static void gpu_write(u64 address, u64 value, u64 length) {
    void *to = locate(address, &length);
    move(to, &value, length);
}

static void gpu_copy(u64 to, u64 from, u64 length) {
    for (u64 done = 0, piece; done < length; done += piece) {
        piece = length - done;
        void *source = locate(from + done, &piece), *target = locate(to + done, &piece);
        move(target, source, piece);
    }
}

/* ---- Commands ---- */

enum { SUBCHANNELS = 8, COPY_SUBCHANNEL = 4, METHODS = 4096, FIRST_ENGINE_METHOD = 0x100, MOST_CHANNELS = 256 };

static struct channel {
    const struct object *object; /* NULL once it is freed */
    u64 ring, high_address;
    u32 *put; /* where libcuda says how far it has filled the ring */
    u32 entries, next_entry;
    u32 *words, length, next_word; /* of the push buffer that it is working through */
    bool waits, is_for_checkpoint;
    u32 uploaded;
    u32 last[SUBCHANNELS][METHODS]; /* the last value given to each method */
} channels[MOST_CHANNELS];
static u32 channels_used;

/* The five other ways to release a semaphore. In each, the last method does it. */
enum { HOST_ADDRESS_LOW = 0x5c, HOST_ADDRESS_HIGH = 0x60, HOST_VALUE_LOW = 0x64, HOST_VALUE_HIGH = 0x68 };
enum { HOST_EXECUTE = 0x6c };
enum { OLD_ADDRESS_HIGH = 0x10, OLD_ADDRESS_LOW = 0x14, OLD_VALUE = 0x18, OLD_EXECUTE = 0x1c };
enum { COPY_ADDRESS_HIGH = 0x240, COPY_ADDRESS_LOW = 0x244, COPY_VALUE_LOW = 0x248, COPY_VALUE_HIGH = 0x24c };
enum { COPY_LAUNCH = 0x300 };
enum { REPORT_ADDRESS_HIGH = 0x1b00, REPORT_ADDRESS_LOW = 0x1b04, REPORT_VALUE = 0x1b08, REPORT_EXECUTE = 0x1b0c };
enum { WIDE_VALUE_LOW = 0x158, WIDE_VALUE_HIGH = 0x15c, WIDE_ADDRESS_LOW = 0x160, WIDE_ADDRESS_HIGH = 0x164 };
enum { WIDE_EXECUTE = 0x168 };

/* The two ways to move bytes: the copy engine's, and small uploads that travel among the commands. */
enum { COPY_FROM_HIGH = 0x400, COPY_FROM_LOW = 0x404, COPY_TO_HIGH = 0x408, COPY_TO_LOW = 0x40c, COPY_BYTES = 0x418 };
enum { UPLOAD_BYTES = 0x180, UPLOAD_TO_HIGH = 0x188, UPLOAD_TO_LOW = 0x18c, UPLOAD_BEGIN = 0x1b0, UPLOAD_WORD = 0x1b4 };
enum { KERNEL_AT = 0x2b4, SEND_KERNEL = 0x2c0 };

#define PAIR(name) (last[name##_LOW / 4] | (u64)last[name##_HIGH / 4] << 32)

static u32 bits(u64 value, int lowest, int count) { return (u32)(value >> lowest & ((1ull << count) - 1)); }

static void release(u64 address, u64 value, bool is_wide, bool with_time) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (with_time) gpu_write(address + 8, (u64)now.tv_sec * 1000000000 + (u64)now.tv_nsec, 8);
    gpu_write(address, value, is_wide ? 8 : 4);
}

/* In `value`, the low bits tell a release from a wait. Others ask for 8 bytes and not 4, and for the time. */
static void run_copy_method(struct channel *channel, const u32 *last, u32 method, u32 value) {
    if (method != COPY_LAUNCH) return;
    bool is_plain_copy = bits(value, 0, 2) != 0 && bits(value, 9, 2) == 0; /* one line, and no fill */
    if (is_plain_copy && !(channel->is_for_checkpoint && has_fault("restore-loses-data")))
        gpu_copy(PAIR(COPY_TO), PAIR(COPY_FROM), last[COPY_BYTES / 4]);
    if (bits(value, 3, 2)) release(PAIR(COPY_ADDRESS), PAIR(COPY_VALUE), bits(value, 27, 1), bits(value, 3, 2) == 2);
}

/* A kernel's description names the semaphore that it releases when it ends. That of a graph only counts it up. */
static void end_kernel(u64 description) {
    enum { SEMAPHORE_OFFSET = 80 };
    u32 now;
    struct {
        u32 low, high, value;
    } semaphore;
    if (!gpu_read(description + SEMAPHORE_OFFSET, &semaphore, sizeof semaphore)) return;
    u64 address = (u64)bits(semaphore.high, 0, 25) << 32 | semaphore.low;
    if (address && gpu_read(address, &now, sizeof now))
        release(address, semaphore.value == 1 ? now + 1 : semaphore.value, false, false);
}

static void run_compute_method(struct channel *channel, const u32 *last, u32 method, u32 value) {
    u32 bytes = last[UPLOAD_BYTES / 4], done = 4 * channel->uploaded;
    if (method == UPLOAD_BEGIN) channel->uploaded = 0;
    if (method == UPLOAD_WORD && done < bytes) {
        gpu_write(PAIR(UPLOAD_TO) + done, value, bytes - done < 4 ? bytes - done : 4);
        channel->uploaded++;
    }
    if (method == SEND_KERNEL) end_kernel((u64)last[KERNEL_AT / 4] << 8);
    if (method == REPORT_EXECUTE && bits(value, 0, 2) == 0)
        release(PAIR(REPORT_ADDRESS), last[REPORT_VALUE / 4], false, !bits(value, 28, 1));
    if (method == WIDE_EXECUTE && bits(value, 0, 2) == 0)
        release(PAIR(WIDE_ADDRESS), PAIR(WIDE_VALUE), bits(value, 12, 1), bits(value, 3, 2) == 0);
}

static void run_host_method(struct channel *channel, const u32 *last, u32 method, u32 value) {
    enum { RELEASE = 1, OLD_RELEASE = 2, FIRST_REDUCTION = 6 };
    u32 operation = bits(value, 0, 3);
    if (method == HOST_EXECUTE && operation == RELEASE)
        release(PAIR(HOST_ADDRESS), PAIR(HOST_VALUE), bits(value, 24, 1), bits(value, 25, 1));
    else if (method == HOST_EXECUTE && operation < FIRST_REDUCTION)
        channel->waits = true;
    if (method == OLD_EXECUTE && bits(value, 0, 5) == OLD_RELEASE)
        release(PAIR(OLD_ADDRESS), last[OLD_VALUE / 4], false, false);
}

static void run_method(struct channel *channel, u32 subchannel, u32 method, u32 value) {
    u32 *last = channel->last[method < FIRST_ENGINE_METHOD ? 0 : subchannel];
    last[method / 4 % METHODS] = value;
    if (method < FIRST_ENGINE_METHOD)
        run_host_method(channel, last, method, value);
    else if (subchannel == COPY_SUBCHANNEL)
        run_copy_method(channel, last, method, value);
    else
        run_compute_method(channel, last, method, value);
}

/* A push buffer is a row of headers, each followed by its values. */
static void run_next_header(struct channel *channel) {
    enum { INCREMENTING = 1, IMMEDIATE = 4, INCREMENT_ONCE = 5 };
    u32 header = channel->words[channel->next_word++];
    u32 kind = bits(header, 29, 3), count = bits(header, 16, 13);
    u32 subchannel = bits(header, 13, 3), method = 4 * bits(header, 0, 12);
    if (kind == IMMEDIATE) run_method(channel, subchannel, method, count);
    for (u32 i = 0; kind != IMMEDIATE && i < count && channel->next_word < channel->length; i++) {
        run_method(channel, subchannel, method, channel->words[channel->next_word++]);
        if (kind == INCREMENTING || (kind == INCREMENT_ONCE && i == 0)) method += 4;
    }
}

static bool take_next_entry(struct channel *channel) {
    enum { SET_HIGH_ADDRESS = 4 };
    u64 entry;
    u32 filled;
    if (!move(&filled, channel->put, sizeof filled) || filled == channel->next_entry) return false;
    if (!gpu_read(channel->ring + sizeof entry * channel->next_entry, &entry, sizeof entry)) return false;
    channel->next_entry = (channel->next_entry + 1) % channel->entries;
    u32 length = bits(entry, 42, 21);
    if (length == 0 && bits(entry, 32, 8) == SET_HIGH_ADDRESS) channel->high_address = (u64)bits(entry, 8, 17) << 40;
    if (!(channel->words = realloc(channel->words, (length + 1) * sizeof(u32)))) abort();
    bool is_read = gpu_read(channel->high_address | (entry & 0xfffffffffc), channel->words, length * sizeof(u32));
    channel->length = is_read ? length : 0;
    channel->next_word = 0;
    return true;
}

/* Returns whether it got any further. A wait for another channel's semaphore keeps copies in their order. */
static bool run_channel(struct channel *channel) {
    const u32 *last = channel->last[0];
    u32 seen;
    if (channel->waits && gpu_read(PAIR(HOST_ADDRESS), &seen, sizeof seen) && (int)(seen - (u32)PAIR(HOST_VALUE)) < 0)
        return false;
    channel->waits = false;
    if (channel->next_word == channel->length && !take_next_entry(channel)) return false;
    while (channel->next_word < channel->length && !channel->waits) run_next_header(channel);
    return true;
}

/* It has no doorbell, and polls. What is still awaited after some idle rounds is a kernel's to release, so it is not
 * waited for. */
static void *run_gpu(void *unused) {
    enum { PATIENT_ROUNDS = 3, EAGER_ROUNDS = 200 };
    prctl(PR_SET_NAME, "fake-gpu");
    for (u32 idle_rounds = 0;;) {
        idle_rounds++;
        lock_driver();
        for (struct channel *channel = channels; channel < channels + channels_used; channel++) {
            channel->waits &= idle_rounds <= PATIENT_ROUNDS;
            if (channel->object && run_channel(channel)) idle_rounds = 0;
        }
        unlock_driver();
        if (idle_rounds) usleep(idle_rounds < EAGER_ROUNDS ? 100 : 5000);
    }
    return unused;
}

void add_channel(const struct object *object, const void *parameters) {
    enum { PUT_OFFSET = 0x8c };
    const struct {
        u32 error_object, buffer_object;
        u64 ring;
        u32 entries, flags, context_share, address_space, control_memory[8];
        u64 control_offset[8];
    } *wanted = parameters;
    u32 index = 0;
    while (index < channels_used && channels[index].object) index++;
    if (index == MOST_CHANNELS) abort();
    char *control_memory = content_of(find_object(object->client, wanted->control_memory[0])->memory);
    free(channels[index].words);
    channels[index] = (struct channel){.object = object,
                                       .ring = wanted->ring,
                                       .entries = wanted->entries,
                                       .put = (u32 *)(control_memory + wanted->control_offset[0] + PUT_OFFSET),
                                       .is_for_checkpoint = is_checkpointing() && wanted->ring < 1ull << 32};
    pthread_t gpu;
    if (index == channels_used && channels_used++ == 0) pthread_create(&gpu, NULL, run_gpu, NULL);
}

void remove_channel(const struct object *object) {
    for (u32 i = 0; i < channels_used; i++)
        if (channels[i].object == object) channels[i].object = NULL;
}

void forget_gpu(void) { mapping_count = channels_used = 0; }
