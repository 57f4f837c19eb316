/* Reads a checkpoint. All of it is checked before any weight changes. */
#include "internal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "json.h"

enum { MAX_HEADER = 100000000 };

struct array {
    model_type type;
    const char *values;
    size_t bytes;
    bool has_checksum;
    uint64_t checksum;
};

struct checkpoint {
    const char *path, *cells;
    size_t cell_bytes;
    struct json json;
    /* One for each of the program's weights. */
    struct array *arrays;
    model_error *error;
};

static model_status damaged(const struct checkpoint *file, const char *problem) {
    return fail(file->error, MODEL_ERROR_CHECKPOINT, "%s is damaged: %s", file->path, problem);
}

static model_status misfit(const struct checkpoint *file, const char *name, const char *problem) {
    return fail(file->error, MODEL_ERROR_CHECKPOINT, "%s does not fit the program: %s %s", file->path, name, problem);
}

static model_status read_metadata(struct checkpoint *file) {
    struct json *json = &file->json;
    if (json_accept(json, "null")) return MODEL_SUCCESS;
    for (int n = 0; json_member(json, n); n++) {
        bool is_version = !strcmp(json->text, CHECKPOINT_VERSION_KEY);
        size_t prefix = strlen(CHECKSUM_PREFIX);
        bool is_checksum = !strncmp(json->text, CHECKSUM_PREFIX, prefix);
        const struct weight *summed = is_checksum ? find_weight(json->text + prefix) : NULL;
        json_skip(json);
        if (summed && !json->is_broken) {
            file->arrays[summed - program.weights].has_checksum = true;
            file->arrays[summed - program.weights].checksum = strtoull(json->text, NULL, 16);
        }
        if (is_version && !json->is_broken && strcmp(json->text, CHECKPOINT_VERSION))
            return fail(file->error, MODEL_ERROR_CHECKPOINT, "%s has checkpoint version %.20s, not " CHECKPOINT_VERSION,
                        file->path, json->text);
    }
    return MODEL_SUCCESS;
}

/* Gives how many numbers the array has, of which it keeps the first `most`. */
static int read_sizes(struct json *json, uint64_t *sizes, int most) {
    int count = 0;
    for (; json_item(json, count); count++) {
        uint64_t size = json_size(json);
        if (count < most) sizes[count] = size;
    }
    return count;
}

static int read_type(struct json *json) {
    json_string(json);
    int type = MODEL_TYPE_BOOL;
    while (type >= 0 && strcmp(types[type].safetensors_name, json->text)) type--;
    return type;
}

static model_status read_array(struct checkpoint *file, const struct weight *weight) {
    struct json *json = &file->json;
    const model_tensor *wanted = &weight->described;
    uint64_t shape[MAX_RANK], span[2];
    int type = -1, rank = -1, ends = 0;
    for (int n = 0; json_member(json, n); n++) {
        if (!strcmp(json->text, "dtype")) type = read_type(json);
        else if (!strcmp(json->text, "shape")) rank = read_sizes(json, shape, MAX_RANK);
        else if (!strcmp(json->text, "data_offsets")) ends = read_sizes(json, span, 2);
        else json_skip(json);
    }
    if (json->is_broken || ends != 2) return damaged(file, "its header is not valid");
    if (type < 0 || (type != (int)wanted->type && !(is_float(type) && is_float(wanted->type))))
        return misfit(file, wanted->name, "has another type");
    if (rank != wanted->rank || memcmp(shape, wanted->shape, (size_t)rank * sizeof *shape))
        return misfit(file, wanted->name, "has another shape");
    if (span[0] > span[1] || span[1] - span[0] != wanted->cells * types[type].size)
        return damaged(file, "an array's size does not match its shape");
    if (span[1] > file->cell_bytes) return damaged(file, "it ends too early");
    struct array *array = &file->arrays[weight - program.weights];
    array->type = type;
    array->values = file->cells + span[0];
    array->bytes = span[1] - span[0];
    return MODEL_SUCCESS;
}

/* A program that only serves passes over training state. A step must match it, or it would not go on as it was. */
static bool may_pass_over(const char *name) {
    if (find_weight(STEP)) return !strcmp(name, TOTAL_STEPS) || !strcmp(name, SUMMED_LOSS_WEIGHT);
    return !strncmp(name, TRAINING_PREFIX, strlen(TRAINING_PREFIX));
}

static model_status read_header(struct checkpoint *file) {
    struct json *json = &file->json;
    model_status status = MODEL_SUCCESS;
    for (int n = 0; !status && json_member(json, n); n++) {
        const struct weight *weight = find_weight(json->text);
        if (!strcmp(json->text, METADATA)) status = read_metadata(file);
        else if (weight) status = read_array(file, weight);
        else if (may_pass_over(json->text)) json_skip(json);
        else status = misfit(file, json->text, "is not one of its weights");
    }
    return status || json_at_end(json) ? status : damaged(file, "its header is not valid");
}

static model_status verify(const struct checkpoint *file) {
    for (const struct array *array = file->arrays; array < file->arrays + program.weight_count; array++) {
        if (!array->values) continue;
        for (const struct array *other = file->arrays; other < array; other++)
            if (other->values && other->values < array->values + array->bytes &&
                array->values < other->values + other->bytes)
                return damaged(file, "two arrays overlap");
        struct hash hash = start_hash();
        if (array->has_checksum && array->checksum != finish_array_checksum(&hash, array->values, array->bytes))
            return fail(file->error, MODEL_ERROR_CHECKPOINT, "%s is damaged: %s does not match its checksum",
                        file->path, program.weights[array - file->arrays].described.name);
    }
    return MODEL_SUCCESS;
}

static model_status assign(model_context *context, const struct checkpoint *file) {
    for (int n = 0; n < program.weight_count; n++) {
        const struct array *array = &file->arrays[n];
        const char *name = program.weights[n].described.name;
        if (!array->values && !may_pass_over(name)) return misfit(file, name, "is missing");
        if (array->values && !values_fit(&program.weights[n], array->type, array->values))
            return misfit(file, name, "holds a value that overflows its type, or values that mostly underflow it");
    }
    for (int n = 0; n < program.weight_count; n++) {
        const struct array *array = &file->arrays[n];
        if (array->values) store_values(context, &program.weights[n], array->type, array->values);
    }
    if (context->chosen_total_steps) *context->total_steps = context->chosen_total_steps;
    return MODEL_SUCCESS;
}

static model_status load(model_context *context, struct checkpoint *file, const char *content, size_t bytes) {
    uint64_t length;
    if (bytes <= sizeof length || !memchr("{ \t\n\r", content[sizeof length], 5))
        return fail(file->error, MODEL_ERROR_CHECKPOINT, "%s is not a checkpoint: it is not a safetensors file",
                    file->path);
    memcpy(&length, content, sizeof length);
    if (length > bytes - sizeof length || length > MAX_HEADER) return damaged(file, "it ends inside its header");
    file->cells = content + sizeof length + length;
    file->cell_bytes = bytes - sizeof length - length;
    file->json = (struct json){content + sizeof length, file->cells, malloc(length + 1), false};
    file->arrays = calloc((size_t)program.weight_count + 1, sizeof *file->arrays);
    model_status status = file->json.text && file->arrays
                              ? read_header(file)
                              : fail(file->error, MODEL_ERROR_RESOURCES, "there is no memory to read %s", file->path);
    if (!status) status = verify(file);
    if (!status) {
        begin_turn(context);
        status = assign(context, file);
        end_turn(context);
    }
    free(file->json.text);
    free(file->arrays);
    return status;
}

model_status model_load_state(model_context *context, const char *path, model_error *error) {
    if (!context || !path) return fail(error, MODEL_ERROR_ARGUMENT, "the context or the path is NULL");
    model_status status = require_own_weights(context, error);
    if (status) return status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail(error, MODEL_ERROR_FILE, "cannot read %s: %m", path);
    struct stat found;
    size_t bytes = !fstat(descriptor, &found) && S_ISREG(found.st_mode) ? (size_t)found.st_size : 0;
    char *content = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    if (content == MAP_FAILED) {
        status = fail(error, MODEL_ERROR_FILE, "cannot read %s: %m", path);
    } else {
        status = load(context, &(struct checkpoint){.path = path, .error = error}, content, bytes);
        if (content) munmap(content, bytes);
    }
    close(descriptor);
    return status;
}
