/* A program to start from. `ocannlc export` never replaces it.
 *
 *     cc -O2 main.c libmodel.a -lm -lpthread -o main && ./main
 *
 * It makes one call, and prints how each output begins. Its arguments are files of raw cells, as NumPy's `tofile`
 * writes them: one for each input, and then one to write for each output. With none, the inputs are zero.
 * An input's shape may follow its file, as in x.bin:2,77,5. Otherwise it is that of the first entry's example.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static model_error error;

/* Names come from files, and a terminal would obey their control characters. */
static void print_text(FILE *stream, const char *text) {
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        int is_c1 = c[0] == 0xC2 && c[1] >= 0x80 && c[1] < 0xA0;
        if (is_c1) c++;
        fprintf(stream, is_c1 || *c < ' ' || *c == 0x7F ? "\\u%04x" : "%c", *c);
    }
}

static void quit(const char *subject, const char *problem) {
    print_text(stderr, subject);
    fputs(": ", stderr);
    print_text(stderr, problem);
    fputs("\n", stderr);
    exit(EXIT_FAILURE);
}

static void check(model_status status) {
    if (status != MODEL_SUCCESS) quit("error", error.message);
}

/* Cuts the shape off an argument such as x.bin:2,77,5, and says whether it had one. */
static int take_shape(char *argument, int rank, int64_t *shape) {
    char *colon = strrchr(argument, ':'), *at = colon;
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789,")]) return 0;
    int axis = 0;
    while (axis < rank && *at && at[1] && at[1] != ',') shape[axis++] = strtoll(at + 1, &at, 10);
    if (axis < rank || *at) quit(argument, "does not have one size for each axis of its input");
    *colon = '\0';
    return 1;
}

/* The library has accepted the shape, so this cannot overflow. */
static model_tensor with_shape(model_tensor tensor, const int64_t *shape) {
    tensor.shape = shape;
    tensor.cells = 1;
    for (int axis = 0; axis < tensor.rank; axis++) tensor.cells *= (size_t)shape[axis];
    tensor.bytes = tensor.cells * model_type_size(tensor.type);
    return tensor;
}

static void *new_array(const model_tensor *tensor) {
    void *cells = calloc(tensor->bytes + 1, 1);
    if (!cells) quit(tensor->name, "out of memory");
    return cells;
}

static void read_array(const char *path, const model_tensor *tensor, void *cells) {
    FILE *file = fopen(path, "rb");
    if (!file) quit(path, "cannot be read");
    if (fread(cells, 1, tensor->bytes + 1, file) != tensor->bytes)
        quit(path, "does not have the size of its input; a shape may follow the file, as in x.bin:2,77,5");
    fclose(file);
}

static void write_array(const char *path, const model_tensor *tensor, const void *cells) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(cells, 1, tensor->bytes, file) != tensor->bytes || fclose(file))
        quit(path, "cannot be written");
}

static void print_array(const model_tensor *tensor, const void *cells) {
    print_text(stdout, tensor->name);
    printf(" [");
    for (int axis = 0; axis < tensor->rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("]:");
    for (size_t n = 0; n < tensor->cells && n < 6; n++) {
        if (tensor->type == MODEL_TYPE_F32) printf(" %.9g", ((const float *)cells)[n]);
        else if (tensor->type == MODEL_TYPE_F64) printf(" %.17g", ((const double *)cells)[n]);
        else if (tensor->type == MODEL_TYPE_I64) printf(" %lld", (long long)((const int64_t *)cells)[n]);
        else {
            size_t size = tensor->bytes / tensor->cells, byte = size;
            for (printf(" 0x"); byte--;) printf("%02x", ((const unsigned char *)cells)[n * size + byte]);
        }
    }
    puts(tensor->cells > 6 ? " ..." : "");
}

int main(int argc, char **argv) {
    const model_entry *first = model_describe(0);
    const int files = argc - 1, ins = first->input_count, outs = first->output_count;
    if (files && files != ins && files != ins + outs)
        quit(argv[0], "give a file for each input, and perhaps each output");

    /* C has no empty arrays. */
    int64_t given[MODEL_INPUTS + 1][MODEL_MAX_RANK];
    const int64_t *shapes[MODEL_INPUTS + 1] = {0};
    for (int n = 0; n < ins; n++) {
        if (files && take_shape(argv[1 + n], first->inputs[n].rank, given[n])) shapes[n] = given[n];
        else if (first->example_shapes) shapes[n] = first->example_shapes[n];
    }
    int entry;
    model_shape output_shapes[MODEL_OUTPUTS];
    check(model_infer_shapes(shapes, 0, &entry, output_shapes, &error));

    void *inputs[MODEL_INPUTS + 1] = {0}, *outputs[MODEL_OUTPUTS] = {0};
    for (int n = 0; n < ins; n++) {
        model_tensor input = with_shape(first->inputs[n], shapes[n]);
        inputs[n] = new_array(&input);
        if (files) read_array(argv[1 + n], &input, inputs[n]);
    }

    model_options options = {.weights_path = "model.weights"};
    if (MODEL_NEEDS_TOTAL_STEPS) options.total_steps = 1000;
    model_context *context;
    check(model_create(&context, &options, &error));
    /* To train, go round this with a new batch each time, between model_load_state and model_save_state.
     * The outputs are NULL, so the call makes them. */
    check(model_run(context, entry, shapes, (const void *const *)inputs, outputs, output_shapes, &error));
    model_destroy(context);

    for (int n = 0; n < outs; n++) {
        model_tensor result = with_shape(first->outputs[n], output_shapes[n].shape);
        print_array(&result, outputs[n]);
        if (files > ins) write_array(argv[1 + ins + n], &result, outputs[n]);
        free(outputs[n]);
    }
    for (int n = 0; n < ins; n++) free(inputs[n]);
    return 0;
}
