// Enough of libcuda to tell whether it has been initialised. CUDA_STANDIN names a file to note that in.
#include <stdio.h>
#include <stdlib.h>

static int is_initialised;

static int initialise(unsigned flags) {
    const char *path = getenv("CUDA_STANDIN");
    if (path) fclose(fopen(path, "a"));
    is_initialised = 1;
    return 0;
}

int cuInit(unsigned flags) { return initialise(flags) + flags; }

int cuDeviceGetCount(int *count) { return is_initialised ? 0 : 3; }

// As in the real driver, this need not be the address that is exported.
int cuGetProcAddress(const char *name, void **found, int version, unsigned long flags) {
    *found = initialise;
    return 0;
}
