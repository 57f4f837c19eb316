/* Writes a checkpoint: a safetensors file of every named weight, in its logical layout. */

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

/* Writes the whole file. `values` has room for any one weight. */
static model_status write_checkpoint(const model_context *context, FILE *file, const char *path, char *values,
                                     uint64_t *checksums, model_error *error) {
    REQUIRE(values && checksums, RESOURCES, "there is no memory to write %s", path);
    REQUIRE(write_header(file, checksums), FILE, "cannot write %s: %m", path);
    for (const struct weight *weight = NULL; (weight = next_to_save(weight));) {
        const model_tensor *tensor = &weight->described;
        fetch_values(context, weight, values);
        /* Only a run that has diverged is refused. A frozen weight may be infinite on purpose. */
        bool is_trained = weight->is_updated && find_weight(STEP);
        REQUIRE(!is_trained || all_finite(tensor->type, values, tensor->cells), NOT_FINITE,
                "%s is not finite; nothing was saved", tensor->name);
        checksums[weight - program.weights] = array_checksum(values, tensor->bytes);
        REQUIRE(fwrite(values, 1, tensor->bytes, file) == tensor->bytes, FILE, "cannot write %s: %m", path);
    }
    REQUIRE(write_header(file, checksums) && !ferror(file) && !fflush(file), FILE, "cannot write %s: %m", path);
    return MODEL_SUCCESS;
}

/* So that a slip of the keyboard cannot replace the weights or the data. */
static bool may_replace(const char *path, const struct stat *found) {
    FILE *file = S_ISREG(found->st_mode) ? fopen(path, "rbe") : NULL;
    if (!file) return false;
    char start[9];
    bool is_checkpoint = looks_like_safetensors(start, fread(start, 1, sizeof start, file));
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
    REQUIRE(context && path, ARGUMENT, "the context or the path is NULL");
    REQUIRE(!find_weight(METADATA), CHECKPOINT, "no checkpoint can hold " METADATA);
    char resolved[PATH_MAX], draft[PATH_MAX];
    const char *target = realpath(path, resolved) ? resolved : path;
    struct stat found;
    bool exists = !stat(target, &found);
    REQUIRE(!exists || may_replace(target, &found), FILE, "%s is not a checkpoint, so it is not replaced", path);
    FILE *file = open_draft(target, draft, exists ? 0600 : 0666 & ~context->private_bits);
    REQUIRE(file, FILE, "cannot write %s: %m", path);
    /* If it cannot keep its group, the new one gets no access. */
    if (exists) fchmod(fileno(file), found.st_mode & (fchown(fileno(file), (uid_t)-1, found.st_gid) ? 07707 : 07777));

    char *values = malloc(program.largest_weight_bytes + 1);
    uint64_t *checksums = calloc((size_t)program.weight_count + 1, sizeof *checksums);
    begin_turn(context);
    model_status status = write_checkpoint(context, file, path, values, checksums, error);
    end_turn(context);
    if (!status && (fsync(fileno(file)) || rename(draft, target)))
        status = fail(error, MODEL_ERROR_FILE, "cannot write %s: %m", path);
    free(values);
    free(checksums);
    fclose(file);
    if (status) unlink(draft);
    return status;
}
