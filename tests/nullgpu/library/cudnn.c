/* cuDNN's graph API. Every graph has one engine, which needs no workspace. */
#include "nullgpu.h"

#include <cudnn.h>

static __thread cudaStream_t cudnn_stream;

/* A descriptor knows only if a convolution went into it. torch's other graphs are attention. */
struct descriptor { int convolves; };

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { *handle = new_handle(); return 0; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t h, cudaStream_t s) { cudnn_stream = s; return 0; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t h, cudaStream_t *s) { *s = cudnn_stream; return 0; }
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t self) { free(self); return 0; }
SUCCEEDS(cudnnBackendFinalize) SUCCEEDS(cudnnDestroy)
MISSING(cudnnCreateTensorDescriptor) /* All of the older API begins with it. */

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
    struct descriptor *self = *made = malloc(sizeof *self);
    self->convolves = type == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR;
    return 0;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t self,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    struct descriptor *const *parts = values;
    for (int at = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && at < count; at++)
        if (parts[at]) ((struct descriptor *)self)->convolves |= parts[at]->convolves;
    return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t self,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *count, void *values) {
    int is_part = type == CUDNN_TYPE_BACKEND_DESCRIPTOR && name != CUDNN_ATTR_ENGINE_KNOB_INFO &&
                  name != CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (count) *count = is_part || type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
    if (!values || !wanted) return 0;
    if (is_part) **(struct descriptor **)values = *(struct descriptor *)self;
    if (type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    if (type == CUDNN_TYPE_INT64)
        *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    return 0;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t operands) {
    int convolves = ((struct descriptor *)plan)->convolves;
    NOTE_ON(cudnn_stream, "kernel", convolves ? "cudnn convolution" : "cudnn attention");
    return 0;
}
