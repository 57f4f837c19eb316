/* Writes a checkpoint: a safetensors file of every named weight, in its logical layout. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Starting from NULL, visits the widest types first, so that every array in the file is aligned. */
static const struct weight *next_to_save(const struct weight *weight) {
    size_t size = weight ? types[weight->described.type].size : 8;
    for (weight = weight ? weight + 1 : program.weights; size; size /= 2, weight = program.weights)
        for (; weight < program.weights + program.weight_count; weight++)
            if (types[weight->described.type].size == size) return weight;
    return NULL;
}

static void write_key(FILE *file, const char *prefix, const char *name) {
    fprintf(file, ",\"%s", prefix);
    for (const unsigned char *c = (const unsigned char *)name; *c; c++)
        fprintf(file, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputs("\":", file);
}

static void write_entry(FILE *file, const model_tensor *tensor, size_t offset) {
    write_key(file, "", tensor->name);
    fprintf(file, "{\"dtype\":\"%s\",\"shape\":[", types[tensor->type].safetensors_name);
    for (int axis = 0; axis < tensor->rank; axis++)
        fprintf(file, "%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
    fprintf(file, "],\"data_offsets\":[%zu,%zu]}", offset, offset + tensor->bytes);
}

/* Its length does not depend on the checksums, so it is written again once they are known. */
static bool write_header(FILE *file, const uint64_t *checksums) {
    uint64_t length = 0;
    size_t offset = 0;
    if (fseek(file, sizeof length, SEEK_SET)) return false;
    fputs("{\"" METADATA "\":{\"" CHECKPOINT_VERSION_KEY "\":\"" CHECKPOINT_VERSION "\"", file);
    for (int n = 0; n < program.weight_count; n++) {
        write_key(file, CHECKSUM_PREFIX, program.weights[n].described.name);
        fprintf(file, "\"%016llx\"", (unsigned long long)checksums[n]);
    }
    fputc('}', file);
    for (const struct weight *weight = NULL; (weight = next_to_save(weight)); offset += weight->described.bytes)
        write_entry(file, &weight->described, offset);
    fputc('}', file);
    fprintf(file, "%*s", (int)(-ftell(file) & 7), "");
    length = (uint64_t)ftell(file) - sizeof length;
    return !fseek(file, 0, SEEK_SET) && fwrite(&length, sizeof length, 1, file) && !fseek(file, 0, SEEK_END);
}

/* Gives the first weight that a diverged run has made infinite or NaN. A frozen one may be so on purpose. */
static const struct weight *write_cells(const model_context *context, FILE *file, uint64_t *checksums) {
    char piece[1 << 15];
    bool trains = find_weight(STEP);
    for (const struct weight *weight = NULL; (weight = next_to_save(weight));) {
        size_t size = types[weight->described.type].size, cells = weight->described.cells;
        struct hash hash = start_hash();
        size_t count = 0;
        for (size_t first = 0; first < cells && !ferror(file); first += count) {
            hash_stripes(&hash, piece, count * size);
            count = cells - first < sizeof piece / size ? cells - first : sizeof piece / size;
            fetch_cells(context, weight, first, count, piece);
            if (trains && weight->is_updated && !all_finite(weight->described.type, piece, count)) return weight;
            fwrite(piece, size, count, file);
        }
        checksums[weight - program.weights] = finish_array_checksum(&hash, piece, count * size);
    }
    return NULL;
}

/* So that a slip of the keyboard cannot replace the weights or the data. */
static bool may_replace(const char *path, const struct stat *found) {
    if (!S_ISREG(found->st_mode)) return false;
    char start[9];
    FILE *file = fopen(path, "rbe");
    if (!file) return false;
    bool is_checkpoint = fread(start, sizeof start, 1, file) && !start[7] && memchr("{ \t\n\r", start[8], 5);
    fclose(file);
    return is_checkpoint || !found->st_size;
}

/* It is named as `ocannlc train` names its drafts, which removes those of saves that were killed. */
static FILE *open_draft(const char *target, char draft[PATH_MAX], mode_t mode) {
    const char *slash = strrchr(target, '/'), *name = slash ? slash + 1 : target;
    for (unsigned tag = (unsigned)getpid() << 10;; tag++) {
        if (snprintf(draft, PATH_MAX, "%.*s.%.200s.%08x.part", (int)(name - target), target, name, tag) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return NULL;
        }
        int descriptor = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (descriptor < 0 && errno == EEXIST) continue;
        FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
        if (!file && descriptor >= 0) {
            close(descriptor);
            unlink(draft);
        }
        return file;
    }
}

model_status model_save_state(model_context *context, const char *path, model_error *error) {
    if (!context || !path) return fail(error, MODEL_ERROR_ARGUMENT, "the context or the path is NULL");
    if (find_weight(METADATA)) return fail(error, MODEL_ERROR_CHECKPOINT, "no checkpoint can hold " METADATA);
    char resolved[PATH_MAX], draft[PATH_MAX];
    const char *target = realpath(path, resolved) ? resolved : path;
    struct stat found;
    bool exists = !stat(target, &found);
    if (exists && !may_replace(target, &found))
        return fail(error, MODEL_ERROR_FILE, "%s is not a checkpoint, so it is not replaced", path);
    FILE *file = open_draft(target, draft, exists ? 0600 : 0666);
    if (!file) return fail(error, MODEL_ERROR_FILE, "cannot write %s: %m", path);
    /* If it cannot keep its group, the new one gets no access. */
    if (exists) fchmod(fileno(file), found.st_mode & (fchown(fileno(file), (uid_t)-1, found.st_gid) ? 07707 : 07777));

    uint64_t *checksums = calloc((size_t)program.weight_count + 1, sizeof *checksums);
    bool has_header = checksums && write_header(file, checksums);
    begin_turn(context);
    const struct weight *broken = has_header ? write_cells(context, file, checksums) : NULL;
    end_turn(context);
    model_status status = MODEL_SUCCESS;
    if (broken)
        status = fail(error, MODEL_ERROR_NOT_FINITE, "%s is not finite; nothing was saved", broken->described.name);
    else if (!has_header || !write_header(file, checksums) || ferror(file) || fflush(file) || fsync(fileno(file)) ||
             rename(draft, target))
        status = fail(error, MODEL_ERROR_FILE, "cannot write %s: %m", path);
    free(checksums);
    fclose(file);
    if (status) unlink(draft);
    return status;
}
