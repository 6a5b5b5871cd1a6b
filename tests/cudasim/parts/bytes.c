/* Device bytes
 * A device address is a PROT_NONE reservation. Its bytes lie at that same
 * offset of a sparse memfd, outside the RSS, and are XORed with POISON so that
 * memory never written reads as 0xA5 rather than as plausible zeros. */

static void execute(const Op *op) {
    static char buf[1 << 17];
    for (size_t row = 0; row < op->rows; row++)
        for (size_t at = 0, n; at < op->width; at += n) {
            n = op->width - at < sizeof buf ? op->width - at : sizeof buf;
            char *dst = op->dst + row * op->dpitch + at;
            const char *src = op->src + row * op->spitch + at;
            if (!op->src)
                memset(buf, op->fill, n);
            else if (!(op->kind & D2H))
                memcpy(buf, src, n);
            else if (pread(store, buf, n, (off_t)src) != (ssize_t)n)
                die("cudasim: device read");
            if (op->kind == H2D || op->kind == D2H)
                for (size_t i = 0; i < n; i++)
                    buf[i] ^= POISON;
            if (!(op->kind & H2D))
                memcpy(dst, buf, n);
            else if (pwrite(store, buf, n, (off_t)dst) != (ssize_t)n)
                die("cudasim: device write");
        }
}
