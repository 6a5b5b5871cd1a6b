/* Devices: compute capability 8.0, all peers of one another */

typedef struct { /* cudaDeviceProp */
    char name[256], uuid[16], luid[8];
    unsigned luidDeviceNodeMask;
    size_t totalGlobalMem, sharedMemPerBlock;
    int regsPerBlock, warpSize;
    size_t memPitch;
    int maxThreadsPerBlock, maxThreadsDim[3], maxGridSize[3];
    size_t totalConstMem;
    int major, minor;
    size_t textureAlignment, texturePitchAlignment;
    int multiProcessorCount, skipped[54], maxThreadsPerMultiProcessor, rest[100];
} Properties;

int cudaGetDeviceProperties(Properties *p, int dev) {
    API;
    NEED(valid(dev), BAD_DEVICE);
    *p = (Properties){"cudasim",
                      {1 + physical[dev]},
                      "",
                      0,
                      capacity,
                      49152,
                      65536,
                      32,
                      INT32_MAX,
                      1024,
                      {1024, 1024, 64},
                      {INT32_MAX, 65535, 65535},
                      65536,
                      8,
                      0,
                      512,
                      32,
                      108,
                      {0},
                      2048};
    return OK;
}

int cudaDeviceGetAttribute(int *value, int attribute, int dev) {
    static const int known[] = {[1] = 1024, 1024,        1024,     64,      INT32_MAX,
                                65535,      65535,       49152,    65536,   32,
                                [16] = 108, [39] = 2048, [41] = 1, [75] = 8}; /* cudaDeviceAttr */
    API;
    NEED(valid(dev), BAD_DEVICE);
    *value = (size_t)attribute < sizeof known / sizeof *known ? known[attribute] : 0;
    return OK;
}

int cudaGetDeviceCount(int *n) {
    *n = 0;
    API;
    *n = count;
    return OK;
}

int cudaGetDevice(int *dev) {
    API;
    *dev = current;
    return OK;
}

int cudaSetDevice(int dev) {
    API;
    NEED(valid(dev), BAD_DEVICE);
    active[current = dev] = 1;
    return OK;
}

int cudaDeviceGetPCIBusId(char *s, int n, int dev) {
    API;
    NEED(valid(dev), BAD_DEVICE);
    snprintf(s, n, "0000:%02x:00.0", physical[dev]);
    return OK;
}

int cudaDeviceCanAccessPeer(int *can, int dev, int peer) {
    API;
    NEED(valid(dev) && valid(peer), BAD_DEVICE);
    *can = dev != peer;
    return OK;
}

int cudaDeviceEnablePeerAccess(int peer, int flags) {
    API;
    NEED(valid(peer), BAD_DEVICE);
    return OK;
}

int cudaDriverGetVersion(int *version) {
    *version = 13000;
    return OK;
}

int cudaPeekAtLastError(void) {
    return last_error;
}

int cudaGetLastError(void) {
    int error = last_error;
    last_error = OK;
    return error;
}
