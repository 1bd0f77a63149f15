/* libcuda.so.1: error texts, and the functions that PyCUDA imports but that have no body here. */

#include "cuda.h"

static const char *describe(Result error) {
    switch (error) {
    case SUCCESS: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case NOT_INITIALIZED: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    case INVALID_CONTEXT: return "invalid device context";
    case NOT_FOUND: return "named symbol not found";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case INVALID_ADDRESS_SPACE: return "operation not supported on global/shared address space";
    case INVALID_PC: return "invalid program counter";
    case LAUNCH_FAILED: return "unspecified launch failure";
    case NOT_SUPPORTED: return "operation not supported";
    case SYSTEM_DRIVER_MISMATCH:
        return "system has unsupported display driver / cuda driver combination";
    }
    return NULL;
}

Result cuGetErrorString(Result error, const char **text) {
    *text = describe(error);
    return *text ? SUCCESS : INVALID_VALUE;
}

/* Python resolves every symbol at import, so each must exist even if it is never called. */
#define NONE(name) Result name(void) { return NOT_SUPPORTED; }

NONE(cuArray3DCreate_v2) NONE(cuArray3DGetDescriptor_v2) NONE(cuArrayCreate_v2)
NONE(cuArrayDestroy) NONE(cuArrayGetDescriptor_v2) NONE(cuCtxAttach)
NONE(cuCtxDisablePeerAccess) NONE(cuCtxEnablePeerAccess) NONE(cuCtxGetApiVersion)
NONE(cuCtxGetCacheConfig) NONE(cuCtxGetLimit) NONE(cuCtxGetSharedMemConfig)
NONE(cuCtxSetCacheConfig) NONE(cuCtxSetLimit) NONE(cuCtxSetSharedMemConfig)
NONE(cuDeviceCanAccessPeer) NONE(cuDeviceGetByPCIBusId) NONE(cuEventCreate) NONE(cuEventDestroy_v2)
NONE(cuEventElapsedTime) NONE(cuEventQuery) NONE(cuEventRecord) NONE(cuEventSynchronize)
NONE(cuFuncGetAttribute) NONE(cuFuncSetAttribute) NONE(cuFuncSetBlockShape)
NONE(cuFuncSetCacheConfig) NONE(cuFuncSetSharedSize) NONE(cuIpcCloseMemHandle)
NONE(cuIpcGetEventHandle) NONE(cuIpcGetMemHandle) NONE(cuIpcOpenEventHandle)
NONE(cuIpcOpenMemHandle_v2) NONE(cuLaunch) NONE(cuLaunchGrid) NONE(cuLaunchGridAsync)
NONE(cuLaunchKernel) NONE(cuLinkAddData_v2) NONE(cuLinkAddFile_v2) NONE(cuLinkComplete)
NONE(cuLinkCreate_v2) NONE(cuLinkDestroy) NONE(cuMemAllocManaged) NONE(cuMemAllocPitch_v2)
NONE(cuMemHostGetDevicePointer_v2) NONE(cuMemHostGetFlags) NONE(cuMemHostRegister_v2)
NONE(cuMemHostUnregister) NONE(cuMemcpy2DAsync_v2) NONE(cuMemcpy2DUnaligned_v2) NONE(cuMemcpy2D_v2)
NONE(cuMemcpy3DAsync_v2) NONE(cuMemcpy3DPeer) NONE(cuMemcpy3DPeerAsync) NONE(cuMemcpy3D_v2)
NONE(cuMemcpyAtoA_v2) NONE(cuMemcpyAtoD_v2) NONE(cuMemcpyAtoH_v2) NONE(cuMemcpyDtoA_v2)
NONE(cuMemcpyHtoA_v2) NONE(cuMemcpyPeer) NONE(cuMemcpyPeerAsync) NONE(cuMemsetD16Async)
NONE(cuMemsetD16_v2) NONE(cuMemsetD2D16Async) NONE(cuMemsetD2D16_v2) NONE(cuMemsetD2D32Async)
NONE(cuMemsetD2D32_v2) NONE(cuMemsetD2D8Async) NONE(cuMemsetD2D8_v2) NONE(cuMemsetD32Async)
NONE(cuMemsetD32_v2) NONE(cuMemsetD8Async) NONE(cuModuleGetFunction) NONE(cuModuleGetGlobal_v2)
NONE(cuModuleGetSurfRef) NONE(cuModuleGetTexRef) NONE(cuModuleLoad) NONE(cuModuleLoadData)
NONE(cuModuleLoadDataEx) NONE(cuModuleUnload) NONE(cuParamSetSize) NONE(cuParamSetTexRef)
NONE(cuParamSetf) NONE(cuParamSeti) NONE(cuParamSetv) NONE(cuProfilerInitialize)
NONE(cuProfilerStart) NONE(cuProfilerStop) NONE(cuStreamAttachMemAsync) NONE(cuStreamWaitEvent)
NONE(cuSurfRefGetArray) NONE(cuSurfRefSetArray) NONE(cuTexRefCreate) NONE(cuTexRefDestroy)
NONE(cuTexRefGetAddressMode) NONE(cuTexRefGetAddress_v2) NONE(cuTexRefGetArray)
NONE(cuTexRefGetFilterMode) NONE(cuTexRefGetFlags) NONE(cuTexRefGetFormat)
NONE(cuTexRefSetAddress2D_v3) NONE(cuTexRefSetAddressMode) NONE(cuTexRefSetAddress_v2)
NONE(cuTexRefSetArray) NONE(cuTexRefSetFilterMode) NONE(cuTexRefSetFlags) NONE(cuTexRefSetFormat)
