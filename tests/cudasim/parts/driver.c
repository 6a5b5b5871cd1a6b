/* The little of the driver API and NVML that torch and CuPy ask for */

int cuDevicePrimaryCtxGetState(int dev, int *flags, int *on) {
    API;
    NEED(valid(dev), BAD_DEVICE);
    *flags = 0, *on = active[dev];
    return OK;
}

int cuCtxGetCurrent(void **context) {
    API;
    *context = active[current] ? legacy[current] : NULL;
    return OK;
}

int cuCtxGetDevice(int *dev) {
    return cudaGetDevice(dev);
}

int cuGetErrorString(int error, const char **text) {
    *text = error == NO_KERNEL ? "cudasim: no kernel image is available"
                               : "cudasim: driver call failed";
    return OK;
}

int cuGetErrorName(int error, const char **text) {
    *text = error == NO_KERNEL ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_UNKNOWN";
    return OK;
}

static void *own(const char *name) { /* a function exported by this library, or NULL */
    static void *self;
    Dl_info info;
    if (!self && dladdr(own, &info))
        self = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(self, name);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags,
                                     int *status) {
    *function = own(name) ?: (void *)unsupported;
    if (status)
        *status = 0;
    return OK;
}

SAME(nvmlInit, nothing);
SAME(nvmlInit_v2, nothing);
SAME(nvmlDeviceGetHandleByPciBusId_v2, nothing);
SAME(nvmlDeviceGetNvLinkRemoteDeviceType, unsupported);
SAME(nvmlDeviceGetNvLinkRemotePciInfo_v2, unsupported);
SAME(nvmlSystemGetCudaDriverVersion_v2, cudaDriverGetVersion);

int nvmlDeviceGetCount_v2(int *n) {
    *n = installed();
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses(void *dev, int *n, void *list) {
    *n = 0;
    return OK;
}
