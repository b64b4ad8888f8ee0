/* A stand-in for NVIDIA's driver, written from the documentation of the CUDA driver API.
 * It knows one allocation, on GPU 1, and refuses each call that the documentation forbids. */
#define _GNU_SOURCE
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, NOT_READY = 600 };
enum { ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900 };
typedef unsigned long long pointer;

/* The test sets these. */
pointer base, size;
int has_dmabuf = 1, managed, is_virtual, has_context_flags = 1, has_faulted, bus;
/* And it reads these. */
pointer exported_base, exported_size;
int synchronous, retained, pushed, context_flags = 4, handles;

static int initialized, primary;
static __thread void *current;
static __thread int capture_mode;

#define REQUIRE(condition, error) if (!initialized) return NOT_INITIALIZED; if (!(condition)) return error
#define IS_OURS(address) ((address) >= base && (address) < base + size)

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : (initialized = 1, OK); }

int cuGetErrorName(int error, const char **name) {
    *name = error == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    REQUIRE(ordinal == 1, INVALID_VALUE);
    *device = 71;
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    REQUIRE(attribute == 124 && device == 71, INVALID_VALUE);
    *value = has_dmabuf;
    return OK;
}

int cuDeviceGetPCIBusId(char *text, int length, int device) {
    REQUIRE(device == 71 && length >= 13, INVALID_VALUE);
    snprintf(text, length, "0000:%02X:00.0", bus);
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    REQUIRE(device == 71, INVALID_VALUE);
    retained++;
    *context = &primary;
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    REQUIRE(device == 71 && retained, INVALID_CONTEXT);
    retained--;
    return OK;
}

int cuCtxPushCurrent_v2(void *context) {
    REQUIRE(context == &primary && retained, INVALID_CONTEXT);
    current = context;
    pushed++;
    return OK;
}

int cuCtxPopCurrent_v2(void **context) {
    REQUIRE(current, INVALID_CONTEXT);
    *context = current;
    current = NULL;
    pushed--;
    return OK;
}

int cuCtxGetFlags(unsigned *flags) {
    REQUIRE(current, INVALID_CONTEXT);
    *flags = context_flags;
    return OK;
}

int cuCtxSetFlags(unsigned flags) {
    REQUIRE(current, INVALID_CONTEXT);
    REQUIRE(has_context_flags, NOT_SUPPORTED);
    context_flags = flags;
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return OK;
}

/* The program's streams are small numbers, and count their kernels. An event, or a stream that
 * cuStreamCreate made, holds the count that it waits for on each of them. */
enum { STREAMS = 8 };
typedef struct { int awaited[STREAMS]; } waiter;
int queued[STREAMS], finished[STREAMS];

/* This is what a producer of DLPack does, with an event and cuStreamWaitEvent. */
void wait_for_stream(waiter *who, size_t stream) {
    stream += !stream;
    who->awaited[stream] = queued[stream];
}

static int create(waiter **made) {
    REQUIRE(current, INVALID_CONTEXT);
    *made = calloc(1, sizeof(waiter));
    handles++;
    return OK;
}

static int destroy(waiter *made) {
    REQUIRE(retained, INVALID_CONTEXT);
    free(made);
    handles--;
    return OK;
}

/* A stream without the flag would wait for the default stream too. */
int cuStreamCreate(waiter **stream, unsigned flags) { return flags == 1 ? create(stream) : INVALID_VALUE; }
int cuStreamDestroy_v2(waiter *stream) { return destroy(stream); }
int cuEventCreate(waiter **event, unsigned flags) { return flags < 8 ? create(event) : INVALID_VALUE; }
int cuEventDestroy_v2(waiter *event) { return destroy(event); }

int cuEventRecord(waiter *event, waiter *stream) {
    REQUIRE(current, INVALID_CONTEXT);
    if ((size_t)stream < STREAMS) wait_for_stream(event, (size_t)stream);
    else *event = *stream;
    return OK;
}

/* It answers as if another thread were capturing a graph. */
int cuEventQuery(waiter *event) {
    REQUIRE(capture_mode == 2, CAPTURE_UNSUPPORTED);
    REQUIRE(!has_faulted, ILLEGAL_ADDRESS);
    for (int stream = 0; stream < STREAMS; stream++)
        if (finished[stream] < event->awaited[stream]) return NOT_READY;
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, pointer address) {
    REQUIRE(IS_OURS(address) && (attribute == 8 || attribute == 9), INVALID_VALUE);
    *(int *)value = attribute == 8 ? managed : 1;
    return OK;
}

int cuPointerSetAttribute(const void *value, int attribute, pointer address) {
    REQUIRE(current, INVALID_CONTEXT);
    REQUIRE(IS_OURS(address) && attribute == 6, INVALID_VALUE);
    REQUIRE(!is_virtual, NOT_SUPPORTED);
    synchronous = *(const unsigned *)value;
    return OK;
}

int cuMemGetHandleForAddressRange(void *handle, pointer start, size_t length, int type, pointer flags) {
    REQUIRE(current, INVALID_CONTEXT);
    REQUIRE(has_dmabuf, NOT_SUPPORTED);
    REQUIRE(type == 1 && !flags && !((start | length) % getpagesize()), INVALID_VALUE);
    REQUIRE(IS_OURS(start) && IS_OURS(start + length - 1), INVALID_VALUE);
    int descriptor = memfd_create("dma-buf", MFD_CLOEXEC);
    REQUIRE(descriptor >= 0 && !ftruncate(descriptor, length), INVALID_VALUE);
    exported_base = start;
    exported_size = length;
    *(int *)handle = descriptor;
    return OK;
}
