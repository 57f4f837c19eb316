/* The weights file, which weights_file.py describes. */
#include "internal.h"

#include <stdio.h>
#include <string.h>

struct header {
    char magic[24];
    uint64_t version, identity, bytes, checksum;
    char padding[WEIGHTS_HEADER_BYTES - 56];
};

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63;

static uint64_t rotated(uint64_t word, int by) { return word << by | word >> (64 - by); }
static uint64_t mixed(uint64_t lane, uint64_t word) { return rotated(lane + word * P2, 31) * P1; }

struct hash start_hash(void) { return (struct hash){{P1 + P2, P2, 0, -P1}, 0}; }

void hash_stripes(struct hash *hash, const char *data, size_t bytes) {
    struct hash running = *hash;
    for (size_t at = 0; at < bytes; at += STRIPE) {
        uint64_t words[4];
        memcpy(words, data + at, STRIPE);
        for (int n = 0; n < 4; n++) running.lanes[n] = mixed(running.lanes[n], words[n]);
    }
    running.bytes += bytes;
    *hash = running;
}

static uint64_t finish_hash(const struct hash *running) {
    const uint64_t *lanes = running->lanes;
    uint64_t hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
    for (int n = 0; n < 4; n++) hash = (hash ^ mixed(0, lanes[n])) * P1 + P4;
    hash += running->bytes;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

uint64_t finish_array_checksum(struct hash *hash, const char *last_cells, size_t bytes) {
    char padded[STRIPE] = {0};
    size_t rest = bytes % STRIPE;
    hash_stripes(hash, last_cells, bytes - rest);
    memcpy(padded, last_cells + bytes - rest, rest);
    hash_stripes(hash, padded, STRIPE);
    return finish_hash(hash);
}

static uint64_t checksum(const char *data, size_t bytes) {
    struct hash hash = start_hash();
    hash_stripes(&hash, data, bytes);
    return finish_hash(&hash);
}

/* `bytes` is the length of the whole file, or any more than the right one. */
static model_status check_weights(const char *what, const struct header *header, const char *weights, size_t bytes,
                                  model_error *error) {
    static const char zeros[sizeof header->padding];
    const char *problem = NULL;
    if (bytes < sizeof header->magic || memcmp(header->magic, MARK, sizeof header->magic))
        problem = "is not a weights file of `ocannlc export`";
    else if (bytes < sizeof *header)
        problem = "is damaged: it ends too early";
    else if (header->version != WEIGHTS_VERSION || header->identity != program.identity ||
             header->bytes != program.weight_bytes || header->checksum != program.checksum)
        problem = "belongs to another export: use the file that was written with this library";
    else if (bytes - sizeof *header < program.weight_bytes)
        problem = "is damaged: it ends too early";
    else if (bytes - sizeof *header > program.weight_bytes)
        problem = "is damaged: there are bytes after its end";
    else if (memcmp(header->padding, zeros, sizeof zeros) ||
             checksum(weights, program.weight_bytes) != program.checksum)
        problem = "is damaged: its checksum does not match";
    return problem ? fail(error, MODEL_ERROR_WEIGHTS, "%s %s", what, problem) : MODEL_SUCCESS;
}

model_status check_weights_image(const char *image, size_t bytes, model_error *error) {
    const char *weights = bytes < WEIGHTS_HEADER_BYTES ? NULL : image + WEIGHTS_HEADER_BYTES;
    return check_weights("options.weights", (const struct header *)image, weights, bytes, error);
}

model_status read_weights_file(const char *path, char *weights, model_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return fail(error, MODEL_ERROR_FILE, "cannot read %s: %m", path);
    setvbuf(file, NULL, _IONBF, 0);
    struct header header;
    size_t bytes = fread(&header, 1, sizeof header, file);
    bytes += fread(weights, 1, program.weight_bytes, file);
    bytes += fgetc(file) != EOF;
    model_status status = ferror(file) ? fail(error, MODEL_ERROR_FILE, "cannot read %s: %m", path)
                                       : check_weights(path, &header, weights, bytes, error);
    fclose(file);
    return status;
}
