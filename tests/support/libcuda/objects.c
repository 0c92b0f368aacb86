/* The process's objects, and the books of its video memory. They share no code with the cap's, which they check. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "books.h"
#include "fake.h"

enum { BUCKETS = 1 << 14 };

static struct object *buckets[BUCKETS];
static u64 used_kib[MOST_CARDS];

u64 fake_used_kib(u32 card) { return used_kib[card]; }

static void change_books(u32 card, int64_t change_kib) {
    static int file;
    if (!file) {
        int low = memfd_create("books", MFD_CLOEXEC);
        file = fcntl(low, F_DUPFD_CLOEXEC, 100); /* above the numbers that a test closes */
        syscall(SYS_close, low);
    }
    off_t start = books_of(uuid_of(card)), kib = (off_t)(used_kib[card] += (u64)change_kib);
    kib += kib && has_fault("hidden-memory") ? 100 << 10 : 0;
    if (kib) fcntl(file, F_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = start, .l_len = kib});
    fcntl(file, F_SETLK, &(struct flock){.l_type = F_UNLCK, .l_start = start + kib, .l_len = BOOKS_LENGTH - kib});
}

static struct object **link_to(u32 client, u32 handle) {
    struct object **link = &buckets[handle % BUCKETS];
    while (*link && ((*link)->client != client || (*link)->handle != handle)) link = &(*link)->next_in_bucket;
    return link;
}

struct object *find_object(u32 client, u32 handle) { return *link_to(client, handle); }

/* Clients differ between processes, as the real driver's do. */
static u32 new_handle(void) {
    static u32 made;
    return 0xc1d00000 + ((u32)getpid() % 4096 << 8) + ++made;
}

static struct object *add(u32 client, u32 parent, u32 *handle, u32 class) {
    struct object *above = find_object(client, parent), *object;
    if (!*handle) *handle = new_handle();
    if ((!above && client != *handle) || find_object(client, *handle)) return NULL;
    if (!(object = malloc(sizeof *object))) abort();
    *object = (struct object){client, parent, *handle, class, above ? above->card : 0, NULL, NULL};
    return *link_to(client, *handle) = object;
}

/* Sizes are rounded as tests/cap/traces shows. */
u32 add_memory(u32 client, u32 parent, u32 *handle, u32 class, u64 *bytes) {
    bool is_video = class == MEMORY_LOCAL_USER;
    u64 page = *bytes >= 2 * MIB ? 2 * MIB : 4096, rounded = is_video ? (*bytes + page - 1) / page * page : *bytes;
    struct object *above = find_object(client, parent), *object;
    if (is_video && above && used_kib[above->card] + rounded / 1024 > HEAP_KIB) return NV_ERR_NO_MEMORY;
    if (is_video && has_fault("checkpoint-fails") && is_checkpointing()) return NV_ERR_NO_MEMORY;
    if (!rounded || !(object = add(client, parent, handle, class))) return NV_ERR_INVALID_OBJECT_HANDLE;
    if (!(object->memory = malloc(sizeof *object->memory))) abort();
    *object->memory = (struct memory){*bytes = rounded, 1, object->card, is_video, NULL, false};
    if (is_video) change_books(object->card, (int64_t)rounded / 1024);
    trace("memory of class %#x as %#x, %lu bytes", class, *handle, rounded);
    return NV_OK;
}

u32 add_object(u32 client, u32 parent, u32 *handle, u32 class, void *parameters) {
    if (class == MEMORY_LOCAL_USER || class == MEMORY_SYSTEM || class == MEMORY_VIRTUAL) {
        struct {
            u64 before[8], size, alignment, offset, limit;
        } *memory = parameters;
        u32 status = add_memory(client, parent, handle, class, &memory->size);
        memory->limit = memory->size - 1;
        return status;
    }
    u32 *first_word = parameters;
    if (class == ROOT || class == ROOT_CLIENT) {
        client = *handle = new_handle();
        parent = 0;
        if (first_word) *first_word = client;
    }
    if (class == DEVICE && *first_word >= card_count()) return NV_ERR_INVALID_OBJECT_HANDLE;
    struct object *object = add(client, parent, handle, class);
    trace("object of class %#x as %#x under %#x%s", class, *handle, parent, object ? "" : " is refused");
    if (!object) return NV_ERR_INVALID_OBJECT_HANDLE;
    if (class == DEVICE) object->card = *first_word;
    if (class == HOPPER_CHANNEL) add_channel(object, parameters);
    return NV_OK;
}

u32 duplicate_object(u32 client, u32 parent, u32 *handle, u32 original_client, u32 original_handle) {
    struct object *original = find_object(original_client, original_handle);
    struct object *copy = original ? add(client, parent, handle, original->class) : NULL;
    if (!copy) return NV_ERR_INVALID_OBJECT_HANDLE;
    if ((copy->memory = original->memory)) copy->memory->handles++;
    return NV_OK;
}

char *content_of(struct memory *memory) {
    if (!memory->content) {
        int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
        memory->content = (char *)syscall(SYS_mmap, NULL, memory->bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        memory->owns_content = true;
    }
    return memory->content;
}

static void free_memory(struct memory *memory) {
    if (memory->is_video) change_books(memory->card, -(int64_t)memory->bytes / 1024);
    if (memory->content) unmap_on_gpu(0, memory);
    if (memory->owns_content) syscall(SYS_munmap, memory->content, memory->bytes);
    free(memory);
}

static void free_children(const struct object *parent) {
    for (u32 bucket = 0; bucket < BUCKETS; bucket++)
        for (struct object *object = buckets[bucket]; object;) {
            bool is_child = object->client == parent->client && object->parent == parent->handle;
            if (is_child) free_object(object->client, object->handle);
            object = is_child ? buckets[bucket] : object->next_in_bucket;
        }
}

u32 free_object(u32 client, u32 handle) {
    struct object *object = find_object(client, handle);
    if (!object) return NV_ERR_INVALID_OBJECT_HANDLE;
    u32 class = object->class;
    if (!object->parent || class == DEVICE || class == SUBDEVICE || class == CHANNEL_GROUP || class == HOPPER_CHANNEL)
        free_children(object);
    if (object->memory && --object->memory->handles == 0) free_memory(object->memory);
    if (class == HOPPER_CHANNEL) remove_channel(object);
    *link_to(client, handle) = object->next_in_bucket;
    free(object);
    return NV_OK;
}

void forget_objects(void) {
    memset(buckets, 0, sizeof buckets);
    memset(used_kib, 0, sizeof used_kib);
}
