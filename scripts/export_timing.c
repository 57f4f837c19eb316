/* The C side of export_timing.py. It reads the files in0, in1... and writes out0, out1... Then, for each count on
 * standard input, it makes that many calls and prints each one's seconds on one line. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static model_error error;

static void require(int condition, const char *problem) {
    if (!condition) exit((fprintf(stderr, "%s\n", problem), EXIT_FAILURE));
}

static FILE *numbered(const char *prefix, int number, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, "%s%d", prefix, number);
    FILE *file = fopen(name, mode);
    require(file != NULL, name);
    return file;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
    const model_entry *entry = model_describe(0);
    void *inputs[MODEL_INPUTS + 1], *outputs[MODEL_OUTPUTS];
    for (int n = 0; n < entry->input_count; n++) {
        size_t bytes = entry->inputs[n].bytes;
        FILE *file = numbered("in", n, "rb");
        require(!posix_memalign(&inputs[n], 64, bytes) && fread(inputs[n], 1, bytes, file) == bytes, "no input");
        fclose(file);
    }
    for (int n = 0; n < entry->output_count; n++)
        require(!posix_memalign(&outputs[n], 64, entry->outputs[n].bytes), "no memory");
    model_context *context;
    require(!model_create(&context, &(model_options){.weights_path = "model.weights"}, &error), error.message);
    require(!model_call(context, 0, (const void *const *)inputs, outputs, &error), error.message);
    for (int n = 0; n < entry->output_count; n++) {
        FILE *file = numbered("out", n, "wb");
        fwrite(outputs[n], 1, entry->outputs[n].bytes, file);
        fclose(file);
    }
    for (int count; scanf("%d", &count) == 1; puts(""), fflush(stdout)) {
        double *seconds = malloc((size_t)count * sizeof *seconds);
        for (int n = 0; n < count; n++) {
            double start = now();
            require(!model_call(context, 0, (const void *const *)inputs, outputs, &error), error.message);
            seconds[n] = now() - start;
        }
        for (int n = 0; n < count; n++) printf("%.9g ", seconds[n]);
        free(seconds);
    }
    model_destroy(context);
    return 0;
}
