/* Copies */

static int fits(Region *r, const char *p, size_t size) {
    return !r || size <= (size_t)(r->base + r->size - p);
}

static int copy(char *dst, size_t dpitch, const char *src, size_t spitch, size_t width, size_t rows,
                int kind, Stream *s, int async) {
    API;
    if (!width || !rows)
        return OK;
    NEED(last_error != NO_KERNEL, NO_KERNEL); /* a refused launch that nobody checked */
    Region *to = find(dst), *from = find(src);
    NEED(width <= dpitch && width <= spitch, BAD_PITCH);
    NEED(dst && src && fits(to, dst, (rows - 1) * dpitch + width) &&
             fits(from, src, (rows - 1) * spitch + width),
         BAD_VALUE);
    int actual = (to && to->dev != HOST ? H2D : 0) | (from && from->dev != HOST ? D2H : 0);
    NEED(kind == INFER || kind == actual, BAD_VALUE);
    C.copied[actual] += width * rows;
    C.uploads += actual == H2D;
    s = stream(s);
    /* A copy between two devices on the default stream is ordered with all work on both. */
    int barrier = actual == D2D && to->dev != from->dev && s == legacy[s->dev];
    if (barrier)
        finish_device(to->dev), finish_device(from->dev);
    enqueue(s, (Op){.dst = dst, src, dpitch, spitch, width, rows, actual});
    /* Left pending: other device-to-device copies, and async ones with pinned host memory. */
    if (actual == D2D ? barrier : !(async && to && from && actual != H2H))
        finish(s);
    return OK;
}

int cudaMemcpy(void *d, void *s, size_t n, int kind) {
    return copy(d, n, s, n, n, 1, kind, 0, 0);
}

int cudaMemcpyAsync(void *d, void *s, size_t n, int kind, Stream *on) {
    return copy(d, n, s, n, n, 1, kind, on, 1);
}

int cudaMemcpy2D(void *d, size_t dp, void *s, size_t sp, size_t w, size_t h, int kind) {
    return copy(d, dp, s, sp, w, h, kind, 0, 0);
}

int cudaMemcpy2DAsync(void *d, size_t dp, void *s, size_t sp, size_t w, size_t h, int kind,
                      Stream *on) {
    return copy(d, dp, s, sp, w, h, kind, on, 1);
}

int cudaMemcpyPeerAsync(void *d, int ddev, void *s, int sdev, size_t n, Stream *on) {
    return copy(d, n, s, n, n, 1, D2D, on, 1);
}

int cudaMemcpyPeer(void *d, int ddev, void *s, int sdev, size_t n) {
    return copy(d, n, s, n, n, 1, D2D, 0, 0);
}

int cudaMemsetAsync(char *p, int value, size_t n, Stream *s) {
    API;
    if (!n)
        return OK;
    Region *r = find(p);
    NEED(r && fits(r, p, n), BAD_VALUE);
    enqueue(
        stream(s),
        (Op){.dst = p, .width = n, .rows = 1, .kind = r->dev == HOST ? H2H : H2D, .fill = value});
    return OK;
}

int cudaMemset(void *p, int value, size_t n) {
    return cudaMemsetAsync(p, value, n, 0);
}
