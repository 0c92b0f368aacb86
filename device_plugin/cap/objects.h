/* This process's objects in the driver, as far as they lead to GPU memory. The caller holds the library's mutex. */
#pragma once
#include <stdbool.h>

#include "driver.h"

struct object {
    u64 key;
    struct object *next_in_bucket;
    struct object *parent, *first_child, *previous_sibling, *next_sibling;
    struct object *previous_twin, *next_twin; /* a ring of the handles that share its memory */
    u64 kib;
    u64 address; /* of managed memory, which has no handle */
    int card;
    char uuid[48]; /* of a device */
};

struct object *find_object(u32 client, u32 handle);

/* Takes the place of any object with that handle. NULL if the host is out of memory. */
struct object *add_object(u32 client, u32 handle, struct object *parent);

/* Makes a new object another handle on the memory of `original`. */
void share_memory(struct object *copy, struct object *original);

/* Hides it and everything under it, until `remove_object`. Their handles are then free for new objects. */
struct object *detach_object(struct object *object);

/* With everything under it, as the driver does. Memory is refunded when its last handle goes. */
void remove_object(struct object *object);

/* Managed memory, by the address of its first byte. Only `has_managed` may be called without the mutex. */
bool has_managed(void);
bool is_managed(u64 address);
struct object *add_managed(u64 address);
void remove_managed(u64 address, u64 length);

/* For the child of a fork. */
void forget_objects(void);
