/* Kernels: refused, reported and counted */

static int refuse_driver() { /* driver calls leave the runtime's last error alone */
    __atomic_add_fetch(&C.launches, 1, __ATOMIC_RELAXED);
    fputs("cudasim: kernel launch refused (kernels cannot run here)\n", stderr);
    return NO_KERNEL;
}

static int refuse() {
    return fail(refuse_driver());
}

static int nothing() {
    return OK;
}

static int unsupported() {
    return UNSUPPORTED;
}

#define SAME(name, as) int name() __attribute__((alias(#as)))
SAME(cudaLaunchKernel, refuse);
SAME(__cudaLaunchKernel, refuse);
SAME(cudaLaunchKernelExC, refuse);
SAME(cudaLaunchCooperativeKernel, refuse);
SAME(cudaGraphLaunch, refuse);
SAME(cuLaunchKernel, refuse_driver);
SAME(cuLaunchKernelEx, refuse_driver);
SAME(cuLaunchCooperativeKernel, refuse_driver);

/* These must succeed, or the launch would be given up before it can be counted. */
typedef struct {
    size_t bytes[3];
    int maxThreadsPerBlock, numRegs, ptxVersion, binaryVersion;
} FuncAttributes;

int cudaFuncGetAttributes(FuncAttributes *a) {
    *a = (FuncAttributes){{0}, 1024, 32, 80, 80};
    return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n) {
    *n = 1;
    return OK;
}

SAME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
     cudaOccupancyMaxActiveBlocksPerMultiprocessor);
SAME(cudaFuncSetAttribute, nothing);
SAME(__cudaPushCallConfiguration, nothing);
SAME(__cudaPopCallConfiguration, nothing);
SAME(__cudaGetKernel, nothing);
SAME(cuModuleUnload, nothing);

int cuModuleLoadData(void **handle) {
    *handle = &C;
    return OK;
}

SAME(cuModuleLoad, cuModuleLoadData);
SAME(cuModuleGetFunction, cuModuleLoadData);
