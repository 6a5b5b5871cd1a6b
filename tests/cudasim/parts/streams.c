/* Streams and events: work runs as late as CUDA's ordering rules allow */

static Stream *stream(Stream *handle) { /* 0, 1: legacy default; 2: per-thread default */
    active[current] = 1;
    if ((uintptr_t)handle != 2)
        return (uintptr_t)handle < 2 ? legacy[current] : handle;
    return per_thread[current] ?: (per_thread[current] = new_stream(current, 0, 0));
}

static uint64_t enqueue(Stream *s, Op op) {
    Op *p = malloc(sizeof *p);
    *p = op;
    s->tail = *(s->head ? &s->tail->next : &s->head) = p;
    s->polls = 0;
    return p->seq = ++issued;
}

/* Run what was issued on s up to seq, and only the other work that it must follow. */
static void drain(Stream *s, uint64_t seq) {
    for (Op *op; s && (op = s->head) && op->seq <= seq; s->head = op->next, free(op)) {
        if (s == legacy[s->dev]) {
            for (Stream *t = streams; t; t = t->next)
                if (t != s && t->dev == s->dev && !(t->flags & 1))
                    drain(t, op->seq);
        } else if (!(s->flags & 1))
            drain(legacy[s->dev], op->seq); /* 1: non-blocking */
        drain(op->after.stream, op->after.seq);
        execute(op);
    }
}

static void finish(Stream *s) {
    drain(s, enqueue(s, (Op){0}));
}

static void finish_device(int dev) { /* HOST: every device */
    for (Stream *s = streams; s; s = s->next)
        if (dev == HOST || s->dev == dev)
            drain(s, issued);
}

/* Pending work is "not ready" once, then completes, so that polling loops end. */
static int query(Stream *s, uint64_t seq, int *polls) {
    if (s && s->head && s->head->seq <= seq && !(*polls)++)
        return NOT_READY;
    return drain(s, seq), OK;
}

int cudaStreamCreateWithPriority(Stream **s, int flags, int priority) {
    API;
    *s = new_stream(current, flags, priority);
    return OK;
}

int cudaStreamCreateWithFlags(Stream **s, int flags) {
    return cudaStreamCreateWithPriority(s, flags, 0);
}

int cudaStreamCreate(Stream **s) {
    return cudaStreamCreateWithPriority(s, 0, 0);
}

int cudaStreamDestroy(Stream *s) {
    return OK;
} /* its pending work stays queued */

int cudaStreamSynchronize(Stream *s) {
    API;
    finish(stream(s));
    return OK;
}

int cudaStreamQuery(Stream *s) {
    API;
    s = stream(s);
    return query(s, issued, &s->polls);
}

int cudaStreamWaitEvent(Stream *s, Event *e, int flags) {
    API;
    enqueue(stream(s), (Op){.after = *e});
    return OK;
}

int cudaStreamGetFlags(Stream *s, int *flags) {
    API;
    *flags = stream(s)->flags;
    return OK;
}

int cudaStreamGetPriority(Stream *s, int *priority) {
    API;
    *priority = stream(s)->priority;
    return OK;
}

int cudaStreamIsCapturing(Stream *s, int *status) {
    API;
    *status = 0;
    return OK;
}

int cudaStreamGetCaptureInfo(Stream *s, int *status) {
    API;
    *status = 0;
    return OK;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
    return OK;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return OK;
}

int cudaDeviceSynchronize(void) {
    API;
    finish_device(current);
    return OK;
}

int cudaEventCreate(Event **e) {
    API;
    *e = calloc(1, sizeof **e);
    (*e)->dev = current;
    return OK;
}

int cudaEventCreateWithFlags(Event **e, int flags) {
    return cudaEventCreate(e);
}

int cudaEventDestroy(Event *e) {
    free(e);
    return OK;
}

int cudaEventRecord(Event *e, Stream *s) {
    API;
    s = stream(s);
    NEED(e->dev == s->dev, BAD_HANDLE);
    *e = (Event){s, enqueue(s, (Op){0}), s->dev};
    return OK;
}

int cudaEventRecordWithFlags(Event *e, Stream *s, int flags) {
    return cudaEventRecord(e, s);
}

int cudaEventSynchronize(Event *e) {
    API;
    drain(e->stream, e->seq);
    return OK;
}

int cudaEventQuery(Event *e) {
    API;
    return query(e->stream, e->seq, &e->polls);
}

int cudaEventElapsedTime() {
    return fail(UNSUPPORTED);
} /* no timings here */
