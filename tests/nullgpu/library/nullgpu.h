/* A null GPU: what stock torch calls in the CUDA runtime, cuBLAS, cuDNN and NCCL, doing nothing.
 *
 * Each call of interest leaves one line of JSON in a log. docs/gpus.md says what that can show.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cuda_runtime_api.h>

#define DEVICES 16
#define DEVICE_BYTES (80ul << 30)

/* All of these libraries return 0 for success. The asm label dodges the header's prototype. */
#define RETURNS(name, value) \
    long null_##name(void) __asm__(#name); \
    long null_##name(void) { return value; }
#define SUCCEEDS(name) RETURNS(name, 0)
#define MISSING(name) RETURNS(name, missing(#name))

#define STREAM ",\"stream\":%zu"
#define NOTE_ON(stream, kind, name) note(kind, name, STREAM, (size_t)(stream))

#pragma GCC visibility push(hidden)
extern __thread int device;
long missing(const char *name);
void *new_handle(void);
cudaError_t fail(cudaError_t error);
void use_device(void);
void move(void *to, const void *from, size_t size);
/* `format` gives further members of the line's object, each after a comma. */
__attribute__((format(printf, 3, 4)))
void note(const char *kind, const char *name, const char *format, ...);
#pragma GCC visibility pop
