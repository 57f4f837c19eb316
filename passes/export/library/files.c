/* The weights file, which weights_file.py describes, and what it shares with checkpoints. */

enum { STRIPE = 32 };

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63;

static uint64_t rotated(uint64_t word, int by) { return word << by | word >> (64 - by); }
static uint64_t mixed(uint64_t lane, uint64_t word) { return rotated(lane + word * P2, 31) * P1; }

/* XXH64 with seed 0, of the bytes and then of zeros that fill up the last of so many stripes. */
static uint64_t xxh64(const char *data, size_t bytes, size_t stripes) {
    uint64_t lanes[4] = {P1 + P2, P2, 0, -P1};
    for (size_t at = 0; at < stripes * STRIPE; at += STRIPE) {
        uint64_t words[4] = {0};
        if (at + STRIPE <= bytes) memcpy(words, data + at, STRIPE);
        else memcpy(words, data + at, bytes - at);
        for (int n = 0; n < 4; n++) lanes[n] = mixed(lanes[n], words[n]);
    }
    uint64_t hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
    for (int n = 0; n < 4; n++) hash = (hash ^ mixed(0, lanes[n])) * P1 + P4;
    hash += stripes * STRIPE;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

/* The checksum of a checkpoint's array covers its cells and then 1 to STRIPE zeros. */
static uint64_t array_checksum(const char *cells, size_t bytes) { return xxh64(cells, bytes, bytes / STRIPE + 1); }

/* Whether a file starts with the length of a header, and then with JSON. */
static bool looks_like_safetensors(const char *start, size_t bytes) {
    return bytes > 8 && !memcmp(start + 4, "\0\0\0\0", 4) && memchr("{ \t\n\r", start[8], 5);
}

/* Keeps new checkpoints as private as a file that their values may come from, as formats/file_guard.py does. */
static void note_source(model_context *context, int descriptor) {
    struct stat source;
    if (fstat(descriptor, &source) || !S_ISREG(source.st_mode) || source.st_mode & S_IROTH) return;
    bool is_shared_with_our_group = source.st_mode & S_IRGRP && source.st_gid == getegid();
    context->private_bits |= is_shared_with_our_group ? S_IRWXO : S_IRWXO | S_IRWXG;
}

/* `bytes` is the length of the whole file, or any more than the right one. */
static model_status check_weights(const char *what, const char *image, size_t bytes, model_error *error) {
    const size_t mark = strlen(MARK), whole = WEIGHTS_HEADER_BYTES + program.weight_bytes;
    /* The rest of the header: four words, and then zeros. */
    const uint64_t words[WEIGHTS_HEADER_BYTES / 8] = {WEIGHTS_VERSION, program.identity, program.weight_bytes,
                                                      program.checksum};
    REQUIRE(bytes >= mark && !memcmp(image, MARK, mark), WEIGHTS, "%s is not a weights file of `ocannlc export`", what);
    REQUIRE(bytes < WEIGHTS_HEADER_BYTES || !memcmp(image + mark, words, 4 * sizeof *words), WEIGHTS,
            "%s belongs to another export: use the file that was written with this library", what);
    REQUIRE(bytes >= whole, WEIGHTS, "%s is damaged: it ends too early", what);
    REQUIRE(bytes == whole, WEIGHTS, "%s is damaged: there are bytes after its end", what);
    uint64_t checksum = xxh64(image + WEIGHTS_HEADER_BYTES, program.weight_bytes, program.weight_bytes / STRIPE);
    REQUIRE(checksum == program.checksum && !memcmp(image + mark, words, WEIGHTS_HEADER_BYTES - mark), WEIGHTS,
            "%s is damaged: its checksum does not match", what);
    return MODEL_SUCCESS;
}

static model_status read_weights_file(model_context *context, const char *path, model_error *error) {
    FILE *file = fopen(path, "rbe");
    REQUIRE(file, FILE, "cannot read %s: %m", path);
    note_source(context, fileno(file));
    setvbuf(file, NULL, _IONBF, 0);
    size_t bytes = fread(context->image, 1, WEIGHTS_HEADER_BYTES + program.weight_bytes, file);
    if (fgetc(file) != EOF) bytes++;
    model_status status = ferror(file) ? fail(error, MODEL_ERROR_FILE, "cannot read %s: %m", path)
                                       : check_weights(path, context->image, bytes, error);
    fclose(file);
    return status;
}
