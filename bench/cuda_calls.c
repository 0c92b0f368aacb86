/* For each line on stdin, prints the nanoseconds that an allocation, a free and a launch took through libcuda.
 * Its argument is how many allocations it holds meanwhile. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* libcuda asks the driver for each allocation of this size. The launches of a round fit in its queue. */
enum { PIECE = 2 << 20, PIECES = 200, LAUNCHES = 200 };

static const char PTX[] = ".version 8.0\n.target sm_70\n.address_size 64\n.visible .entry nothing() { ret; }";
static void *libcuda;

#define FUNCTION(name) ((int (*)())dlsym(libcuda, name))
#define CHECK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int by_size(const void *one, const void *other) {
    return (int)(*(const int64_t *)one - *(const int64_t *)other);
}

static long long median(int64_t *times, size_t count) {
    qsort(times, count, sizeof *times, by_size);
    return times[count / 2];
}

int main(int count, char **arguments) {
    void *context, *module, *kernel;
    uint64_t memory;
    CHECK(!(libcuda = dlopen("libcuda.so.1", RTLD_NOW)));
    int (*allocate)() = FUNCTION("cuMemAlloc_v2"), (*release)() = FUNCTION("cuMemFree_v2");
    int (*launch)() = FUNCTION("cuLaunchKernel"), (*synchronize)() = FUNCTION("cuCtxSynchronize");
    CHECK(FUNCTION("cuInit")(0));
    CHECK(FUNCTION("cuDevicePrimaryCtxRetain")(&context, 0));
    CHECK(FUNCTION("cuCtxSetCurrent")(context));
    CHECK(FUNCTION("cuModuleLoadData")(&module, PTX));
    CHECK(FUNCTION("cuModuleGetFunction")(&kernel, module, "nothing"));
    for (int held = count > 1 ? atoi(arguments[1]) : 0; held > 0; held--) CHECK(allocate(&memory, (size_t)PIECE));

    for (char line[16]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        int64_t allocations[PIECES], frees[PIECES], launches[LAUNCHES];
        for (int piece = 0; piece < PIECES; piece++) {
            int64_t began = now_ns();
            CHECK(allocate(&memory, (size_t)PIECE));
            int64_t allocated = now_ns();
            CHECK(release(memory));
            frees[piece] = now_ns() - allocated;
            allocations[piece] = allocated - began;
        }
        for (int i = 0; i < LAUNCHES; i++) {
            int64_t began = now_ns();
            CHECK(launch(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
            launches[i] = now_ns() - began;
        }
        CHECK(synchronize());
        printf("%lld %lld %lld\n", median(allocations, PIECES), median(frees, PIECES), median(launches, LAUNCHES));
    }
}
