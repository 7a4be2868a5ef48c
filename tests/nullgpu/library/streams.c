/* Streams and events. Work is done as soon as it is queued; the log keeps its order. */
#include "nullgpu.h"

cudaError_t cudaStreamCreate(cudaStream_t *stream) { *stream = new_handle(); return 0; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned f) { return cudaStreamCreate(s); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; return 0; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { *event = new_handle(); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned f) { return cudaEventCreate(e); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t a, cudaEvent_t b) { *ms = 1; return 0; }
cudaError_t cudaDeviceSynchronize(void) { note("sync", __func__, "%s", ""); return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { NOTE_ON(s, "sync", __func__); return 0; }
cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t f, void *data) { f(data); return 0; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    note("order", "record", ",\"event\":%zu" STREAM, (size_t)event, (size_t)stream);
    return 0;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    note("order", "wait", ",\"event\":%zu" STREAM, (size_t)event, (size_t)stream);
    return 0;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    note("sync", __func__, ",\"event\":%zu", (size_t)event);
    return 0;
}

/* For ctypes: the GPU lags behind the host, so that no event is ever found to have passed. */
static atomic_int lags;
void nullgpu_lag(int value) { lags = value; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return lags ? cudaErrorNotReady : 0; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
MISSING(cudaStreamBeginCapture) MISSING(cudaMallocAsync)
