/* A hash table that grows, with a tree through it. */
#define _GNU_SOURCE
#include "objects.h"

#include <stddef.h>
#include <sys/mman.h>

enum { FIRST_BUCKETS = 1024, OBJECTS_AT_A_TIME = 512 };
/* A mapping is keyed by the 2 MiB in which it starts. No client has the handle 0, so no key is taken twice. */
enum { GRANULE_BITS = 21 };

static struct object **buckets, *spare;
static u64 bucket_count, object_count;
static struct object mappings; /* their parent */
static u64 mapping_count;

/* This is not malloc, since the program's allocator may itself be in the middle of a call to the driver. */
static void *pages(u64 bytes) {
    void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

static struct object **bucket_of(u64 key) {
    return &buckets[(key ^ key >> 32) * 0x9e3779b97f4a7c15 >> 32 & (bucket_count - 1)];
}

static void put(struct object *object) {
    object->next_in_bucket = *bucket_of(object->key);
    *bucket_of(object->key) = object;
}

static bool make_room(void) {
    if (!spare) {
        struct object *fresh = pages(OBJECTS_AT_A_TIME * sizeof *fresh);
        if (!fresh) return false;
        for (int i = 1; i < OBJECTS_AT_A_TIME; i++) fresh[i - 1].next_in_bucket = &fresh[i];
        spare = fresh;
    }
    if (object_count < bucket_count) return true;
    u64 old_count = bucket_count, new_count = old_count ? 2 * old_count : FIRST_BUCKETS;
    struct object **old = buckets, **larger = pages(new_count * sizeof *old);
    if (!larger) return old != NULL;
    buckets = larger;
    bucket_count = new_count;
    for (u64 i = 0; i < old_count; i++)
        for (struct object *object = old[i], *next; object; object = next) {
            next = object->next_in_bucket;
            put(object);
        }
    if (old) munmap(old, old_count * sizeof *old);
    return true;
}

static struct object *add(u64 key, struct object *parent) {
    if (!make_room()) return NULL;
    struct object *object = spare;
    spare = spare->next_in_bucket;
    *object = (struct object){.key = key, .parent = parent, .previous_twin = object, .next_twin = object};
    put(object);
    object_count++;
    if (parent) {
        object->next_sibling = parent->first_child;
        if (object->next_sibling) object->next_sibling->previous_sibling = object;
        parent->first_child = object;
    }
    return object;
}

struct object *find_object(u32 client, u32 handle) {
    u64 key = (u64)client << 32 | handle;
    struct object *object = buckets && client ? *bucket_of(key) : NULL;
    while (object && object->key != key) object = object->next_in_bucket;
    return object;
}

struct object *add_object(u32 client, u32 handle, struct object *parent) {
    /* The driver frees a client without a word when its descriptor is closed, and may then use its handles again. */
    struct object *stale = find_object(client, handle);
    for (struct object *above = parent; above; above = above->parent)
        if (above == stale) parent = NULL;
    remove_object(stale);
    return add((u64)client << 32 | handle, parent);
}

void set_flag_of(struct object *object, enum flag flag) {
    if (!object) return;
    change_flag(flag, 1);
    change_flag(object->flag, -1);
    object->flag = flag;
}

void share_memory(struct object *copy, struct object *original) {
    set_flag_of(copy, original->flag);
    copy->kib = original->kib;
    copy->card = original->card;
    copy->previous_twin = original;
    copy->next_twin = original->next_twin;
    copy->next_twin->previous_twin = original->next_twin = copy;
}

static void hide(struct object *object) {
    for (struct object *child = object->first_child; child; child = child->next_sibling) hide(child);
    struct object **link = bucket_of(object->key);
    while (*link && *link != object) link = &(*link)->next_in_bucket;
    if (*link) *link = object->next_in_bucket;
}

struct object *detach_object(struct object *object) {
    if (!object) return NULL;
    hide(object);
    if (object->next_sibling) object->next_sibling->previous_sibling = object->previous_sibling;
    if (object->previous_sibling)
        object->previous_sibling->next_sibling = object->next_sibling;
    else if (object->parent)
        object->parent->first_child = object->next_sibling;
    if (object->parent == &mappings) mapping_count--;
    object->parent = object->previous_sibling = object->next_sibling = NULL;
    return object;
}

void remove_object(struct object *object) {
    if (!detach_object(object)) return;
    while (object->first_child) remove_object(object->first_child);
    if (object->next_twin == object) recharge(object->card, object->kib, 0);
    change_flag(object->flag, -1);
    object->previous_twin->next_twin = object->next_twin;
    object->next_twin->previous_twin = object->previous_twin;
    object->next_in_bucket = spare;
    spare = object;
    object_count--;
}

struct object *find_mapping(u64 address, u64 length) {
    struct object *object = buckets ? *bucket_of(address >> GRANULE_BITS) : NULL;
    while (object && !(object->parent == &mappings && object->address == address && object->length == length))
        object = object->next_in_bucket;
    return object;
}

struct object *add_mapping(u64 address, u64 length, enum mapping mapping) {
    struct object *object = add(address >> GRANULE_BITS, &mappings);
    if (!object) return NULL;
    object->address = address;
    object->length = length;
    object->mapping = mapping;
    mapping_count++;
    return object;
}

/* Goes through the range's granules or through all mappings, whichever is less. */
void remove_mappings(u64 address, u64 length) {
    if (length >> GRANULE_BITS >= mapping_count) {
        for (struct object *object = mappings.first_child, *next; object; object = next) {
            next = object->next_sibling;
            if (object->address - address < length) remove_object(object);
        }
        return;
    }
    for (u64 granule = address >> GRANULE_BITS; granule <= (address + length) >> GRANULE_BITS; granule++)
        for (struct object *object = *bucket_of(granule), *next; object; object = next) {
            next = object->next_in_bucket;
            if (object->parent == &mappings && object->address - address < length) remove_object(object);
        }
}

/* The tables are left where they are, since another thread may have been halfway through a change. */
void forget_objects(void) {
    buckets = NULL;
    spare = mappings.first_child = NULL;
    mapping_count = bucket_count = object_count = 0;
}
