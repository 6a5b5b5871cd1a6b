/* State */

enum {
    OK,
    BAD_VALUE,
    NO_MEMORY,
    BAD_FORK,
    BAD_PITCH = 12,
    NO_DEVICE = 100,
    BAD_DEVICE,
    NO_KERNEL = 209,
    BAD_HANDLE = 400,
    NOT_READY = 600,
    REGISTERED = 712,
    NOT_REGISTERED,
    UNSUPPORTED = 801
};

enum { H2H, H2D, D2H, D2D, INFER }; /* cudaMemcpyKind */

enum { MAX = 16, HOST = -1, POISON = 0xA5 };

typedef struct Region {
    struct Region *next;
    char *base;
    size_t size;
    int dev, registered;
} Region;

typedef struct Stream {
    struct Stream *next;
    struct Op *head, *tail;
    int dev, flags, priority, polls;
} Stream;

typedef struct {
    Stream *stream;
    uint64_t seq;
    int dev, polls;
} Event;

typedef struct Op { /* a copy, a fill (no src), or a marker (no rows) */
    struct Op *next;
    uint64_t seq;
    Event after;
    char *dst;
    const char *src;
    size_t dpitch, spitch, width, rows;
    int kind, fill;
} Op;

struct { /* mirrored by counters.py */
    int64_t device_now[MAX], device_peak[MAX], total_now, total_peak, pinned_now, pinned_peak,
        copied[4], launches, uploads;
} cudasim_counters;

#define C cudasim_counters

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int started, broken, count, physical[MAX], active[MAX], store;
static size_t capacity;
static uint64_t issued;
static Region *regions;
static Stream *streams, *legacy[MAX];
static __thread Stream *per_thread[MAX];
static __thread int current, last_error;

static int fail(int error) {
    return last_error = error;
}

static void die(const char *what) {
    perror(what);
    abort();
}

static void add(int64_t *now, int64_t *peak, int64_t n) {
    if ((*now += n) > *peak)
        *peak = *now;
}

static long env(const char *name, long otherwise) {
    char *s = getenv(name);
    return s ? atol(s) : otherwise;
}

static int installed(void) {
    int n = env("CUDASIM_GPUS", 2);
    return n < MAX ? n : MAX;
}

static int valid(int dev) {
    return dev >= 0 && dev < count;
}

static Stream *new_stream(int dev, int flags, int priority) {
    Stream *s = malloc(sizeof *s);
    *s = (Stream){streams, .dev = dev, .flags = flags, .priority = priority};
    return streams = s;
}

/* As with real CUDA, a child forked after the first call cannot use the devices. */
static void forked(void) {
    broken = BAD_FORK;
    pthread_mutex_init(&mutex, NULL);
}

static void start(void) {
    char *s = getenv("CUDA_VISIBLE_DEVICES"), *end;
    if (!s)
        for (; count < installed(); count++)
            physical[count] = count;
    else
        for (int seen = 0;; s = end + (*end == ',')) { /* stops at the first bad entry */
            long id = strtol(s, &end, 10);
            if (end == s || id < 0 || id >= installed())
                break;
            if (seen & 1 << id) {
                count = 0;
                break;
            }
            seen |= 1 << id, physical[count++] = id;
        }
    for (int d = 0; d < count; d++)
        legacy[d] = new_stream(d, 0, 0);
    capacity = env("CUDASIM_MEMORY", 16L << 30);
    if (!count)
        broken = NO_DEVICE;
    else if ((store = memfd_create("cudasim", MFD_CLOEXEC)) < 0 || ftruncate(store, 1L << 47))
        die("cudasim: device store");
    pthread_atfork(NULL, NULL, forked);
    started = 1;
}

/* API opens a call: it holds the lock until return and starts up on first use. */
static void unlock(int *unused) {
    pthread_mutex_unlock(&mutex);
}

#define API                                                                                        \
    int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex);                        \
    if (!started)                                                                                  \
        start();                                                                                   \
    if (broken)                                                                                    \
    return fail(broken)
#define NEED(condition, error)                                                                     \
    if (!(condition))                                                                              \
    return fail(error)
