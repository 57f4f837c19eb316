/* Reads a checkpoint. All of it is checked before any weight changes. */

enum { MAX_HEADER = 100000000, SHORTEST_ENTRY = sizeof "\"data_offsets\":[0,0]" };

/* What a checkpoint has for one of the program's weights. */
struct array {
    bool is_present;
    model_type type;
    uint64_t offset;
    const char *checksum;
};

struct checkpoint {
    const char *path;
    struct json json;
    /* One for each of the program's weights. */
    struct array *arrays;
    /* Where each of the file's arrays starts and ends, be it of use or not. */
    uint64_t (*spans)[2];
    size_t span_count;
};

#define REQUIRE_SOUND(condition, problem) REQUIRE(condition, CHECKPOINT, "%s is damaged: " problem, file->path)
#define REQUIRE_FIT(condition, name, problem) \
    REQUIRE(condition, CHECKPOINT, "%s does not fit the program: %s " problem, file->path, name)

/* A program that only serves passes over training state. A step must match it, or it would not go on as it was. */
static bool may_pass_over(const char *name) {
    const char *dot = strrchr(name, '.');
    if (!strcmp(dot ? dot + 1 : name, "num_batches_tracked")) return !find_weight(name);
    if (find_weight(STEP)) return !strcmp(name, TOTAL_STEPS) || !strcmp(name, SUMMED_LOSS_WEIGHT);
    return !strncmp(name, TRAINING_PREFIX, strlen(TRAINING_PREFIX));
}

static model_status read_metadata(struct checkpoint *file, model_error *error) {
    if (json_accept(&file->json, "null")) return MODEL_SUCCESS;
    const char *key;
    for (int n = 0; (key = json_key(&file->json, n)); n++) {
        const char *value = json_string(&file->json);
        size_t prefix = strlen(CHECKSUM_PREFIX);
        const struct weight *summed = strncmp(key, CHECKSUM_PREFIX, prefix) ? NULL : find_weight(key + prefix);
        if (summed) file->arrays[summed - program.weights].checksum = value;
        REQUIRE(strcmp(key, CHECKPOINT_VERSION_KEY) || !strcmp(value, CHECKPOINT_VERSION), CHECKPOINT,
                "%s has checkpoint version %.20s, not " CHECKPOINT_VERSION, file->path, value);
    }
    return MODEL_SUCCESS;
}

/* Gives how many numbers the array has, of which it keeps the first `most`. */
static int read_sizes(struct json *json, uint64_t *sizes, int most) {
    int count = 0;
    for (; json_item(json, count, "[", "]"); count++) {
        uint64_t size = json_size(json);
        if (count < most) sizes[count] = size;
    }
    return count;
}

static model_status read_entry(struct checkpoint *file, const char *name, model_error *error) {
    struct json *json = &file->json;
    uint64_t shape[MAX_RANK], *span = file->spans[file->span_count++];
    int rank = -1, ends = 0, type = MODEL_TYPE_BOOL;
    const char *key, *type_name = "";
    for (int n = 0; (key = json_key(json, n)); n++) {
        if (!strcmp(key, "dtype")) type_name = json_string(json);
        else if (!strcmp(key, "shape")) rank = read_sizes(json, shape, MAX_RANK);
        else if (!strcmp(key, "data_offsets")) ends = read_sizes(json, span, 2);
        else json_skip(json, 0);
    }
    REQUIRE_SOUND(!json->is_broken && ends == 2 && span[0] <= span[1], "its header is not valid");
    const struct weight *weight = find_weight(name);
    REQUIRE_FIT(weight || may_pass_over(name), name, "is not one of its weights");
    if (!weight) return MODEL_SUCCESS;

    const model_tensor *wanted = &weight->described;
    struct array *array = &file->arrays[weight - program.weights];
    while (type >= 0 && strcmp(types[type].safetensors_name, type_name)) type--;
    bool is_convertible = type >= 0 && is_float(type) && is_float(wanted->type);
    REQUIRE_FIT(type == (int)wanted->type || is_convertible, name, "has another type");
    REQUIRE_FIT(rank == wanted->rank && !memcmp(shape, wanted->shape, 8 * (size_t)rank), name, "has another shape");
    REQUIRE_SOUND(span[1] - span[0] == wanted->cells * types[type].size, "an array's size does not match its shape");
    REQUIRE_SOUND(!array->is_present, "two arrays have the same name");
    *array = (struct array){true, type, span[0], array->checksum};
    return MODEL_SUCCESS;
}

static int compare_spans(const void *first, const void *second) {
    const uint64_t *a = first, *b = second;
    int side = a[0] == b[0] ? 1 : 0;
    return a[side] < b[side] ? -1 : a[side] > b[side];
}

/* The arrays must fill the rest of the file exactly, as the safetensors library demands. */
static model_status check_spans(struct checkpoint *file, size_t cell_bytes, model_error *error) {
    uint64_t end = 0;
    qsort(file->spans, file->span_count, sizeof *file->spans, compare_spans);
    for (size_t n = 0; n < file->span_count; end = file->spans[n++][1])
        REQUIRE_SOUND(file->spans[n][0] == end, "two arrays overlap, or there is a gap between them");
    REQUIRE_SOUND(end <= cell_bytes, "it ends too early");
    REQUIRE_SOUND(end == cell_bytes, "there are bytes after its end");
    return MODEL_SUCCESS;
}

static model_status assign(model_context *context, const struct checkpoint *file, const char *cells,
                           model_error *error) {
    for (int n = 0; n < program.weight_count; n++) {
        const struct array *array = &file->arrays[n];
        const model_tensor *wanted = &program.weights[n].described;
        REQUIRE_FIT(array->is_present || may_pass_over(wanted->name), wanted->name, "is missing");
        if (!array->is_present) continue;
        size_t bytes = wanted->cells * types[array->type].size;
        REQUIRE(!array->checksum || strtoull(array->checksum, NULL, 16) == array_checksum(cells + array->offset, bytes),
                CHECKPOINT, "%s is damaged: %s does not match its checksum", file->path, wanted->name);
        REQUIRE_FIT(values_fit(&program.weights[n], array->type, cells + array->offset), wanted->name,
                    "holds a value that overflows its type, or values that mostly underflow it");
    }
    for (int n = 0; n < program.weight_count; n++) {
        const struct array *array = &file->arrays[n];
        if (array->is_present) store_values(context, &program.weights[n], array->type, cells + array->offset);
    }
    if (context->chosen_total_steps) *context->total_steps = context->chosen_total_steps;
    return MODEL_SUCCESS;
}

static model_status read_header(struct checkpoint *file, size_t length, model_error *error) {
    const char *name, *end = file->json.at + length;
    for (int n = 0; (name = json_key(&file->json, n)); n++)
        TRY(strcmp(name, METADATA) ? read_entry(file, name, error) : read_metadata(file, error));
    REQUIRE_SOUND(!json_peek(&file->json) && file->json.at == end, "its header is not valid");
    return MODEL_SUCCESS;
}

static model_status load(model_context *context, const char *path, const char *content, size_t bytes,
                         model_error *error) {
    struct checkpoint *file = &(struct checkpoint){.path = path};
    REQUIRE(looks_like_safetensors(content, bytes), CHECKPOINT, "%s is not a checkpoint: it is not a safetensors file",
            path);
    uint64_t length;
    memcpy(&length, content, sizeof length);
    REQUIRE_SOUND(length <= bytes - sizeof length && length <= MAX_HEADER, "it ends inside its header");
    char *header = file->json.at = calloc(length + 1, 1);
    file->arrays = calloc((size_t)program.weight_count + 1, sizeof *file->arrays);
    file->spans = calloc(length / SHORTEST_ENTRY + 1, sizeof *file->spans);
    model_status status = MODEL_SUCCESS;
    if (header && file->arrays && file->spans) memcpy(header, content + sizeof length, length);
    else status = fail(error, MODEL_ERROR_RESOURCES, "there is no memory to read %s", path);
    if (!status) status = read_header(file, length, error);
    if (!status) status = check_spans(file, bytes - sizeof length - length, error);
    begin_turn(context);
    if (!status) status = assign(context, file, content + sizeof length + length, error);
    end_turn(context);
    free(header);
    free(file->arrays);
    free(file->spans);
    return status;
}

model_status model_load_state(model_context *context, const char *path, model_error *error) {
    REQUIRE(context && path, ARGUMENT, "the context or the path is NULL");
    TRY(require_own_weights(context, error));
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    REQUIRE(descriptor >= 0, FILE, "cannot read %s: %m", path);
    note_source(context, descriptor);
    struct stat found;
    size_t bytes = !fstat(descriptor, &found) && S_ISREG(found.st_mode) ? (size_t)found.st_size : 0;
    char *content = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    close(descriptor);
    REQUIRE(content != MAP_FAILED, FILE, "cannot read %s: %m", path);
    model_status status = load(context, path, content, bytes, error);
    if (content) munmap(content, bytes);
    return status;
}
