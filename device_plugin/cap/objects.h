/* This process's objects in the driver, as far as they lead to GPU memory. The caller holds the library's mutex. */
#pragma once
#include <stdbool.h>

#include "count.h"

struct object {
    u64 key;
    struct object *next_in_bucket;
    struct object *parent, *first_child, *previous_sibling, *next_sibling;
    struct object *previous_twin, *next_twin; /* a ring of the handles that share its memory */
    u64 kib;
    int card;
    u64 batch;           /* of video memory: see `unmapped_batch` */
    enum flag flag;      /* what it keeps up for as long as it lives */
    u64 address, length; /* of a mapping, which has no handle */
    enum mapping { MANAGED_MEMORY, STATUS_PAGE, COPY_OF_STATUS_PAGE } mapping;
    bool is_write_combined; /* of host memory */
    char uuid[48];          /* of a device */
};

struct object *find_object(u32 client, u32 handle);

/* Takes the place of any object with that handle. NULL if the host is out of memory. */
struct object *add_object(u32 client, u32 handle, struct object *parent);

void set_flag_of(struct object *object, enum flag flag);

/* Makes a new object another handle on the memory of `original`. */
void share_memory(struct object *copy, struct object *original);

/* Hides it and everything under it, until `remove_object`. Their handles are then free for new objects. */
struct object *detach_object(struct object *object);

/* With everything under it, as the driver does. Memory is refunded when its last handle goes. */
void remove_object(struct object *object);

/* Mappings, by the address of their first byte. */
struct object *find_mapping(u64 address, u64 length);
struct object *add_mapping(u64 address, u64 length, enum mapping mapping);
void remove_mappings(u64 address, u64 length);

/* For the child of a fork. */
void forget_objects(void);
