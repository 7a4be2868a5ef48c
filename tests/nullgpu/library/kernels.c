/* Launches, by name. A library registers each name under the address of a stub on the host. */
#include "nullgpu.h"

#include <cuda.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define KERNEL_SLOTS (1 << 18)
static struct kernel { const void *stub; const char *name; } kernels[KERNEL_SLOTS];

static struct kernel *slot_of(const void *stub) {
    size_t at = (uintptr_t)stub * 0x9E3779B97F4A7C15u >> 46;
    while (kernels[at].stub && kernels[at].stub != stub) at = (at + 1) % KERNEL_SLOTS;
    return &kernels[at];
}

void __cudaRegisterFunction(void **binary, const char *stub, char *symbol, const char *name) {
    pthread_mutex_lock(&lock);
    *slot_of(stub) = (struct kernel){stub, name};
    pthread_mutex_unlock(&lock);
}

RETURNS(__cudaRegisterFatBinary, (long)new_handle())
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)

char *__cxa_demangle(const char *symbol, char *buffer, size_t *length, int *status);

/* Refuses the grids that a GPU refuses, such as the empty one of an empty shard. */
static cudaError_t launch(const char *symbol, dim3 grid, dim3 block, cudaStream_t stream) {
    size_t threads = (size_t)block.x * block.y * block.z;
    int is_empty = !grid.x || !grid.y || !grid.z || !threads;
    if (is_empty || grid.y > 65535 || grid.z > 65535 || threads > 1024)
        return fail(cudaErrorInvalidConfiguration);
    char *name = symbol ? __cxa_demangle(symbol, NULL, NULL, NULL) : NULL;
    NOTE_ON(stream, "kernel", name ? name : symbol ? symbol : "unknown");
    free(name);
    return 0;
}

static __thread struct { dim3 grid, block; size_t shared; cudaStream_t stream; } pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = (typeof(pushed)){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *s) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *s = pushed.stream;
    return 0;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *stub) { *kernel = stub; return 0; }

cudaError_t __cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
    return launch(slot_of(stub)->name, grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
    return launch(slot_of(stub)->name, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *stub, void **arguments) {
    return launch(slot_of(stub)->name, how->gridDim, how->blockDim, how->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90,
        .maxDynamicSharedSizeBytes = 49152,
    };
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *stub, int threads, size_t shared, unsigned flags) {
    *blocks = 2;
    return 0;
}

SUCCEEDS(cudaFuncSetAttribute)

CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = new_handle(); return 0; }
CUresult cuModuleLoad(CUmodule *module, const char *path) { *module = new_handle(); return 0; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
    return (CUresult)launch((const char *)function, (dim3){gx, gy, gz}, (dim3){bx, by, bz}, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction function, void **arguments,
                          void **extra) {
    return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                          how->blockDimY, how->blockDimZ, 0, how->hStream, arguments, extra);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}

SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled)
