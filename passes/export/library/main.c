/* A program to start from. `ocannlc export` never replaces it.
 *
 *     cc -O2 main.c libmodel.a -lm -lpthread -o main && ./main
 *
 * It calls the first entry and prints how each output begins. Its arguments are files of raw cells, as NumPy's
 * `tofile` writes them: one for each input, and then one to write for each output. With none, the inputs are zero.
 */
#include <stdio.h>
#include <stdlib.h>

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

static void *new_array(const model_tensor *tensor) {
    void *cells = calloc(tensor->bytes + 1, 1);
    if (!cells) quit(tensor->name, "out of memory");
    return cells;
}

static void read_array(const char *path, const model_tensor *tensor, void *cells) {
    FILE *file = fopen(path, "rb");
    if (!file) quit(path, "cannot be read");
    if (fread(cells, 1, tensor->bytes + 1, file) != tensor->bytes) quit(path, "does not have the size of its input");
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
    const model_entry *entry = model_describe(0);
    const int files = argc - 1, ins = entry->input_count, outs = entry->output_count;
    if (files && files != ins && files != ins + outs)
        quit(argv[0], "give a file for each input, and perhaps each output");

    /* C has no empty arrays. */
    void *inputs[MODEL_INPUTS + 1] = {0}, *outputs[MODEL_OUTPUTS] = {0};
    for (int n = 0; n < ins; n++) {
        inputs[n] = new_array(&entry->inputs[n]);
        if (files) read_array(argv[1 + n], &entry->inputs[n], inputs[n]);
    }
    for (int n = 0; n < outs; n++) outputs[n] = new_array(&entry->outputs[n]);

    model_options options = {.weights_path = "model.weights"};
    if (MODEL_NEEDS_TOTAL_STEPS) options.total_steps = 1000;
    model_context *context;
    check(model_create(&context, &options, &error));
    /* To train, go round this with a new batch each time, between model_load_state and model_save_state. */
    check(model_call(context, 0, (const void *const *)inputs, outputs, &error));
    model_destroy(context);

    for (int n = 0; n < outs; n++) {
        print_array(&entry->outputs[n], outputs[n]);
        if (files > ins) write_array(argv[1 + ins + n], &entry->outputs[n], outputs[n]);
        free(outputs[n]);
    }
    for (int n = 0; n < ins; n++) free(inputs[n]);
    return 0;
}
