/* libcuda.so.1: contexts and streams. */

#include <stdlib.h>

#include "cuda.h"

enum { MAX_DEPTH = 16 };

typedef struct { Device *device; } Context;

static Context primary[MAX_DEVICES];
static _Thread_local Context *stack[MAX_DEPTH];
static _Thread_local int depth;

Device *current_device(void) { return depth ? stack[depth - 1]->device : NULL; }

Result cuDevicePrimaryCtxRetain(Context **context, int ordinal) {
    REQUIRE(visible_device(ordinal), INVALID_DEVICE);
    primary[ordinal].device = visible_device(ordinal);
    *context = &primary[ordinal];
    return SUCCESS;
}

Result cuDevicePrimaryCtxRelease_v2(int ordinal) {
    return visible_device(ordinal) ? SUCCESS : INVALID_DEVICE;
}

Result cuCtxPushCurrent_v2(Context *context) {
    REQUIRE(context && depth < MAX_DEPTH, INVALID_VALUE);
    stack[depth++] = context;
    return SUCCESS;
}

/* One of the caller's own, as pycuda.autoinit makes. */
Result cuCtxCreate_v2(Context **context, unsigned flags, int ordinal) {
    REQUIRE(visible_device(ordinal), INVALID_DEVICE);
    REQUIRE(*context = malloc(sizeof **context), OUT_OF_MEMORY);
    (*context)->device = visible_device(ordinal);
    return cuCtxPushCurrent_v2(*context);
}

Result cuCtxDetach(Context *context) {
    REQUIRE(depth && stack[depth - 1] == context, INVALID_CONTEXT);
    depth--;
    if (context < primary || context >= primary + MAX_DEVICES) free(context);
    return SUCCESS;
}

Result cuCtxGetCurrent(Context **context) {
    *context = depth ? stack[depth - 1] : NULL;
    return SUCCESS;
}

Result cuCtxPopCurrent_v2(Context **context) {
    REQUIRE_CONTEXT();
    depth--;
    if (context) *context = stack[depth];
    return SUCCESS;
}

Result cuCtxGetDevice(int *ordinal) {
    REQUIRE_CONTEXT();
    for (*ordinal = 0; visible_device(*ordinal) != current_device();) ++*ordinal;
    return SUCCESS;
}

static Result kernel_fault;

/* Not in the real library. A kernel's fault shows at the next wait, and at every one after it. */
void standinFaultKernel(Result error) { kernel_fault = error; }

/* All work is done by the time its call returns, so there is never anything to wait for. */
Result cuCtxSynchronize(void) {
    REQUIRE_CONTEXT();
    return kernel_fault;
}

Result cuStreamSynchronize(void *stream) { return cuCtxSynchronize(); }
Result cuStreamQuery(void *stream) { return cuCtxSynchronize(); }

Result cuStreamCreate(void **stream, unsigned flags) {
    REQUIRE_CONTEXT();
    *stream = malloc(1);
    return *stream ? SUCCESS : OUT_OF_MEMORY;
}

Result cuStreamDestroy_v2(void *stream) {
    free(stream);
    return SUCCESS;
}
