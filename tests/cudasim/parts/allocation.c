/* Allocation */

static Region *find(const void *p) {
    Region *r = regions;
    while (r && (uintptr_t)p - (uintptr_t)r->base >= r->size)
        r = r->next;
    return r;
}

static void account(int dev, int64_t n) {
    if (dev == HOST)
        add(&C.pinned_now, &C.pinned_peak, n);
    else
        add(&C.device_now[dev], &C.device_peak[dev], n), add(&C.total_now, &C.total_peak, n);
}

static int track(void *p, size_t size, int dev, int registered) {
    Region *r = malloc(sizeof *r);
    *r = (Region){regions, p, size, dev, registered};
    regions = r, active[current] = 1;
    return account(dev, size), OK;
}

static int allocate(void **out, size_t size, int dev) {
    *out = NULL;
    if (!size)
        return OK;
    NEED(dev == HOST || size <= capacity - C.device_now[dev], NO_MEMORY);
    void *p = dev == HOST /* pinned pages are resident */
                  ? mmap(0, size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0)
                  : mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    NEED(p != MAP_FAILED, NO_MEMORY);
    return track(*out = p, size, dev, 0);
}

static int release(void *p, int host, int registered) {
    Region **link = &regions, *r;
    if (!p)
        return OK;
    while ((r = *link) && r->base != p)
        link = &r->next;
    NEED(r && (r->dev == HOST) == host && r->registered == registered,
         registered ? NOT_REGISTERED : BAD_VALUE);
    finish_device(HOST); /* freeing synchronizes */
    if (!host)
        fallocate(store, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)p,
                  (r->size + 4095) & ~4095);
    if (!registered)
        munmap(p, r->size);
    account(r->dev, -r->size);
    return *link = r->next, free(r), OK;
}

int cudaMalloc(void **p, size_t size) {
    API;
    return allocate(p, size, current);
}

int cudaFree(void *p) {
    API;
    active[current] = 1;
    return release(p, 0, 0);
}

int cudaHostAlloc(void **p, size_t size, int flags) {
    API;
    return allocate(p, size, HOST);
}

int cudaMallocHost(void **p, size_t size) {
    return cudaHostAlloc(p, size, 0);
}

int cudaFreeHost(void *p) {
    API;
    return release(p, 1, 0);
}

int cudaHostRegister(char *p, size_t size, int flags) {
    API;
    NEED(p && size, BAD_VALUE);
    for (Region *r = regions; r; r = r->next)
        NEED(p + size <= r->base || p >= r->base + r->size, REGISTERED);
    return track(p, size, HOST, 1);
}

int cudaHostUnregister(void *p) {
    API;
    return release(p, 1, 1);
}

int cudaMemGetInfo(size_t *left, size_t *total) {
    API;
    *left = (*total = capacity) - C.device_now[current];
    return OK;
}

typedef struct {
    int type, device;
    const void *devicePointer, *hostPointer;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *a, const void *p) {
    API;
    Region *r = find(p);
    *a = !r               ? (PointerAttributes){0, -2, NULL, p}
         : r->dev == HOST ? (PointerAttributes){1, current, p, p}
                          : (PointerAttributes){2, r->dev, p, NULL};
    return OK;
}
